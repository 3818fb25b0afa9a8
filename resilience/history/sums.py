"""Sums over a selection: from the totals where they cover it, and from calls for the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, Select

from resilience.history.reader import Reader, big, calls, matching, progress, shares, sums
from resilience.history.selection import Selection
from resilience.history.totals import DAY, GRAINS, HOUR, MEASURES

Sums = dict[str, Any]
By = str | int | None
"""What to group by: a column, the width of a bucket of time, or nothing."""

_SHARED = ("input_tokens", "output_tokens", "nanos", "attos")


def summed(
    reader: Reader,
    selection: Selection,
    by: By = None,
    *,
    most: int | None = None,
    measures: Sequence[str] = tuple(MEASURES),
) -> dict[Any, Sums]:
    """The sums of each group. With `most`, only of those that cost most."""
    with reader.snapshot() as connection:
        if most is not None and by == "tenant" and not selection.at_least:
            # Tenants may be very many, so they are ranked by the one sum that decides it.
            top = _summed(connection, reader, selection, by, ("nanos",), most)
            selection = replace(selection, among={**selection.among, by: frozenset(top)})
        groups = _summed(connection, reader, selection, by, measures, None)
        if by == "model":
            _move_shares(connection, reader, selection, groups)
    return groups


def _summed(
    connection: Connection,
    reader: Reader,
    selection: Selection,
    by: By,
    measures: Sequence[str],
    most: int | None,
) -> dict[Any, Sums]:
    mark = connection.execute(sql.select(progress.c.seq)).scalar_one()
    parts = sql.union_all(*_parts(reader, selection, by, measures, mark)).subquery()
    query = sql.select(parts.c.key, *(sql.func.sum(parts.c[name]) for name in measures))
    query = query.group_by(parts.c.key)
    if most is not None:
        query = query.order_by(sql.func.sum(parts.c.nanos).desc(), parts.c.key).limit(most)
    groups = {}
    for key, *values in connection.execute(query):
        found = {
            name: (float if name.endswith("_ms") else int)(value or 0)
            for name, value in zip(measures, values, strict=True)
        }
        if found.get("calls", 1):
            groups[None if by is None else key] = found
    return groups


def _parts(
    reader: Reader, selection: Selection, by: By, measures: Sequence[str], mark: int
) -> Iterator[Select[Any]]:
    of_calls = _grouped(by, calls.c.started, {name: MEASURES[name] for name in measures})
    of_totals = _grouped(by, sums.c.bucket, {name: name for name in measures})

    needed = {*selection.among, *([by] if isinstance(by, str) else [])}
    widths = () if selection.at_least else (HOUR,) if by == HOUR else (DAY, HOUR)
    gaps, covered = [(selection.start, selection.end)], []
    for width in widths:
        grains = [n for n, each in enumerate(GRAINS) if each[0] == width and needed <= {*each[1]}]
        for start, end in list(gaps) if grains else ():
            first, last = -(-start // width) * width, end // width * width
            if first < last:
                gaps.remove((start, end))
                gaps += [gap for gap in ((start, first), (last, end)) if gap[0] < gap[1]]
                covered += [first, last]
                blank = [] if "tenant" in GRAINS[grains[0]][1] else [sums.c.tenant == ""]
                yield of_totals.where(
                    *(sums.c.namespace == reader.namespace, sums.c.grain == grains[0], *blank),
                    *(sums.c.bucket >= big(first), sums.c.bucket < big(last)),
                    *matching(sums, selection),
                )
    for start, end in gaps:
        yield of_calls.where(*reader.where(calls, replace(selection, start=start, end=end)))
    if covered:
        _, *rest = reader.where(calls, replace(selection, start=min(covered), end=max(covered)))
        uncounted = of_calls.where(reader.by_other_index(calls), *rest)
        yield uncounted.where(calls.c.seq > big(mark), calls.c.seen.is_(None))
        yield uncounted.where(calls.c.seen >= 0.0)


def _grouped(by: By, time: Any, measures: dict[str, str]) -> Select[Any]:
    key: ColumnElement[Any] = sql.literal_column(
        f"{time.name} / {by} * {by}" if isinstance(by, int) else by or "0"
    )
    columns: list[ColumnElement[Any]] = [
        sql.func.sum(sql.literal_column(text)).label(name) for name, text in measures.items()
    ]
    query = sql.select(key.label("key"), *columns).select_from(time.table)
    return query if by is None else query.group_by(key)


def _move_shares(
    connection: Connection, reader: Reader, selection: Selection, groups: dict[Any, Sums]
) -> None:
    """Give each model what its own attempts cost, whichever model answered the call."""
    _, *conditions = reader.where(calls, selection)
    # A table of its own, as the filters name columns that shares have too.
    chosen = sql.select(calls.c.id, calls.c.model)
    chosen_calls = chosen.where(reader.by_other_index(calls), *conditions).subquery()
    answered_by = chosen_calls.c.model
    query = (
        sql.select(answered_by, shares.c.model, *(sql.func.sum(shares.c[n]) for n in _SHARED))
        # Shares are few, and an id that no index has makes the search start from them.
        .join_from(shares, chosen_calls, chosen_calls.c.id == shares.c.id.concat(""))
        .group_by(answered_by, shares.c.model)
    )
    for answered, billed, *amounts in connection.execute(query):
        own = groups.setdefault(billed, dict.fromkeys(MEASURES, 0))
        for name, amount in zip(_SHARED, amounts, strict=True):
            groups[answered][name] -= int(amount)
            own[name] += int(amount)
