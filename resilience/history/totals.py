"""Sums by hour and day, so that a report reads thousands of rows where there are millions of calls.

Calls are added some thousands at a time, up to a mark in their sequence. A report adds those past
the mark, and the few that have no final row yet, so it is always exact.
"""

from resilience.history import rows
from resilience.history.database import Database
from resilience.history.rows import CALLS

TOTALS, PROGRESS = "resilience_totals", "resilience_progress"
HOUR = 3_600_000_000
DAY = 24 * HOUR
STEP = 4096
"""How many calls may wait past the mark."""


def _count(condition: str) -> str:
    return f"CASE WHEN {condition} THEN 1 ELSE 0 END"


MEASURES = {
    "calls": "1",
    "errors": _count("status = 'error'"),
    "timeouts": _count("status = 'timeout'"),
    "running": _count("status = 'running'"),
    "streamed": "streaming",
    "estimated": _count(f"marks & {rows.ESTIMATED} > 0"),
    "unpriced": _count(f"marks & {rows.UNPRICED} > 0"),
    "cache_hits": _count(f"marks & {rows.CACHE_HIT} > 0"),
    "fallbacks": _count(f"marks & {rows.FALLBACK} > 0"),
    "retried": _count(f"marks & {rows.RETRIED} > 0"),
    "first_tokens": _count("first_token_ms IS NOT NULL"),
    "first_token_ms": "coalesce(first_token_ms, 0)",
    **{name: name for name in ("duration_ms", "input_tokens", "output_tokens", "cached_tokens")},
    "nanos": "nanos",
    "attos": "attos",
}
"""What one call adds to each sum."""

_FEW = ("agent", "version", "model", "status", "streaming")
DIMENSIONS = ("tenant", *_FEW)
GRAINS = ((DAY, _FEW), (DAY, ("tenant",)), (DAY, DIMENSIONS), (HOUR, _FEW))
"""The width of a bucket, and what it is split by. Tenants may be many, so they are kept apart."""


def catch_up(database: Database) -> None:
    """Add the calls past the mark, if they are many."""
    where_we_are = f"SELECT seq, (SELECT coalesce(max(seq), 0) FROM {CALLS}) FROM {PROGRESS}"
    [(mark, last)] = database.run(where_we_are)
    if last - mark < STEP:
        return
    with database.transaction(alone=True):
        [(mark, last)] = database.run(where_we_are)
        if last > mark:
            _add(database, f"seq > {mark} AND seq <= {last}", "")
            database.run(f"UPDATE {PROGRESS} SET seq = {last}")


def subtract(database: Database, condition: str) -> None:
    """Take out calls that are about to be deleted. It needs a transaction that is `alone`."""
    _add(database, f"{condition} AND seq <= (SELECT seq FROM {PROGRESS})", "-")


def _add(database: Database, condition: str, sign: str) -> None:
    dimensions = ", ".join(DIMENSIONS)
    key = f"namespace, grain, bucket, {dimensions}"
    finest = ", ".join(f"{sign}sum({sql}) AS {name}" for name, sql in MEASURES.items())
    database.run(
        f"WITH finest AS (SELECT namespace, started / {HOUR} * {HOUR} AS bucket, {dimensions}, "
        f"{finest} FROM {CALLS} WHERE {condition} AND seen IS NULL "
        f"GROUP BY namespace, 2, {dimensions}) "
        f"INSERT INTO {TOTALS} ({key}, {', '.join(MEASURES)}) "
        f"SELECT * FROM ({' UNION ALL '.join(map(_coarser, range(len(GRAINS))))}) AS sums "
        f"WHERE true ON CONFLICT ({key}) DO UPDATE SET "
        + ", ".join(f"{name} = {TOTALS}.{name} + excluded.{name}" for name in MEASURES)
    )


def _coarser(grain: int) -> str:
    width, kept = GRAINS[grain]
    blank = {name: "0" if name == "streaming" else "''" for name in DIMENSIONS if name not in kept}
    return (
        f"SELECT namespace, {grain}, bucket / {width} * {width}, "
        f"{', '.join(blank.get(name, name) for name in DIMENSIONS)}, "
        f"{', '.join(f'sum({name})' for name in MEASURES)} "
        f"FROM finest GROUP BY namespace, 3, {', '.join(kept)}"
    )
