"""Retention and deletion, in steps short enough that other writers hardly wait."""

from collections.abc import Sequence

from resilience.history import totals
from resilience.history.database import Database
from resilience.history.options import History
from resilience.history.rows import CALLS, DETAILS, EVENTS, SHARES

RETENTION = "resilience_retention"
KEEP_DETAILS_DAYS, KEEP_DAYS = 30, 365
STEP = 2000


def remember_retention(database: Database, namespace: str, options: History) -> None:
    """Kept in the database, so that a script with the defaults never deletes what others keep."""
    for name in ("keep_details_days", "keep_days"):
        if (days := getattr(options, name)) is not None:
            database.run(
                f"INSERT INTO {RETENTION} (namespace, {name}) VALUES (?, ?) "
                f"ON CONFLICT (namespace) DO UPDATE SET {name} = excluded.{name}",
                *(namespace, days),
            )


def expire(database: Database, namespace: str, now: float) -> int:
    """Delete some of what is past its time, and say how many rows went."""
    sql = f"SELECT keep_details_days, keep_days FROM {RETENTION} WHERE namespace = ?"
    details_days, days = next(iter(database.run(sql, namespace)), (None, None))
    # Whoever keeps details for long means to keep their calls too.
    days = days or max(KEEP_DAYS, details_days or 0)
    details_days = min(details_days or KEEP_DETAILS_DAYS, days)
    # By whole days, so that the work falls to one process a day and not to every short script.
    today = round(now * 1e6) // totals.DAY
    details_from, rows_from = ((today - n) * totals.DAY for n in (details_days, days))

    deleted = delete_older(database, DETAILS, namespace, details_from)
    deleted += delete_older(database, EVENTS, namespace, rows_from)
    old = f"SELECT seq FROM {CALLS} WHERE namespace = ? AND started < ? LIMIT {STEP}"
    if found := database.run(old, namespace, rows_from):
        delete_calls(database, [seq for (seq,) in found])
        deleted += len(found)
    if 0 < deleted < STEP:
        tidy(database)
    return deleted


def delete_older(database: Database, table: str, namespace: str, before: int) -> int:
    old = f"SELECT id FROM {table} WHERE namespace = ? AND started < ? LIMIT {STEP}"
    ids = [each for (each,) in database.run(old, namespace, before)]
    if ids:
        delete_with_details(database, table, ids)
    return len(ids)


def delete_with_details(database: Database, table: str, ids: Sequence[str]) -> None:
    with database.transaction():
        for each in {table, DETAILS}:
            delete_ids(database, each, ids)


def delete_ids(database: Database, table: str, ids: Sequence[str], only: str = "true") -> None:
    for first in range(0, len(ids), STEP):
        some = ids[first : first + STEP]
        marks = ", ".join("?" * len(some))
        database.run(f"DELETE FROM {table} WHERE id IN ({marks}) AND {only}", *some)


def delete_calls(database: Database, seqs: Sequence[int], *, details_only: bool = False) -> None:
    chosen = f"seq IN ({', '.join(map(str, seqs))})"
    with database.transaction(alone=True):
        for table in (DETAILS,) if details_only else (DETAILS, SHARES):
            database.run(f"DELETE FROM {table} WHERE id IN (SELECT id FROM {CALLS} WHERE {chosen})")
        if not details_only:
            totals.subtract(database, chosen)
            database.run(f"DELETE FROM {CALLS} WHERE {chosen}")


def tidy(database: Database) -> None:
    """After deletions: sums that came to nothing still name their tenants."""
    with database.transaction(alone=True):
        database.run(f"DELETE FROM {totals.TOTALS} WHERE calls = 0")
    database.scrub()
