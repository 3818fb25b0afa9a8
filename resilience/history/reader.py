"""Reads one namespace's rows, through SQLAlchemy Core."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, Select, TableClause

from resilience.core.clock import Clock
from resilience.history import rows, totals
from resilience.history.database import Database, PostgreSQL
from resilience.history.errors import HistoryUnavailableError
from resilience.history.plain import column_text
from resilience.history.selection import Selection
from resilience.history.stored import StoredCall, StoredEvent

LOST_AFTER = 60.0
"""Seconds without a heartbeat after which a worker is taken for dead."""

_OUTLIERS = {"nanos": 100_000_000, "duration_ms": 5000, "input_tokens + output_tokens": 10_000}
"""Calls that reach any of these have an index of their own, whose condition is in these words."""

Condition = ColumnElement[bool]


def _table(name: str, *columns: str) -> TableClause:
    return sql.table(name, *map(sql.column, (*rows.COLUMNS.get(name, ()), *columns)))


calls, events = _table(rows.CALLS, "seq", "seen"), _table(rows.EVENTS, "seen")
details, shares = _table(rows.DETAILS), _table(rows.SHARES)
sums = _table(totals.TOTALS, "namespace", "grain", "bucket", *totals.DIMENSIONS, *totals.MEASURES)
progress = _table(totals.PROGRESS, "seq")


def big(number: float) -> ColumnElement[Any]:
    """A bare int would be sent to PostgreSQL as 32 bits."""
    return sql.literal(number, sql.BigInteger if isinstance(number, int) else sql.Double)


def filled(column: ColumnElement[Any]) -> Condition:
    """The condition of the partial indexes, in the very words that SQLite needs to use them."""
    return column != sql.literal_column("''")


def matching(table: TableClause, selection: Selection) -> list[Condition]:
    """All but the period."""
    among = selection.among.items()
    conditions: list[Condition] = [table.c[name].in_(sorted(values)) for name, values in among]
    for names, least in selection.at_least.items():
        first, *others = (table.c[name] for name in names.split(" + "))
        conditions.append(sum(others, first) >= big(least))
    if any(least >= _OUTLIERS[names] for names, least in selection.at_least.items()):
        words = " OR ".join(f"{names} >= {least}" for names, least in _OUTLIERS.items())
        conditions.append(sql.literal_column(f"({words})"))
    return conditions


class Reader:
    def __init__(
        self, database: Database, namespace: str, clock: Clock, flush: Callable[[], None]
    ) -> None:
        self.namespace = column_text(namespace)
        self._database, self._clock, self._flush = database, clock, flush
        self._idle: list[tuple[int, Connection]] = []
        weakref.finalize(self, _close_own, self._idle)

    @contextmanager
    def database(self) -> Iterator[Database]:
        """For changes. Whatever fails in the block is explained in our own words."""
        try:
            yield self._database
        except (sql.exc.DBAPIError, OSError, HistoryUnavailableError) as error:
            raise HistoryUnavailableError(self._database.explain(error)) from None

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """A view that no writer changes, with this process's own records in it."""
        self._flush()
        with self.database() as database, ExitStack() as cleanup:
            connection = cleanup.enter_context(self._reused() or self._connected())
            if isinstance(database, PostgreSQL):
                # Compiling a query would take longer than running it.
                begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL jit = off"
            else:
                begin = "BEGIN"
            connection.exec_driver_sql(begin)
            yield connection
            # A page asks many questions, and connecting to a server takes longer than most.
            if isinstance(database, PostgreSQL) and not self._idle:
                connection.rollback()
                cleanup.pop_all()
                self._idle.append((os.getpid(), connection))

    def where(self, table: TableClause, selection: Selection) -> list[Condition]:
        return [
            table.c.namespace == self.namespace,
            table.c.started >= big(selection.start),
            table.c.started < big(selection.end),
            *matching(table, selection),
        ]

    def by_other_index(self, table: TableClause) -> Condition:
        """The namespace, put so that SQLite does not walk its whole index for it."""
        return table.c.namespace.concat(sql.literal_column("''")) == self.namespace

    def page(
        self,
        selection: Selection,
        limit: int,
        past: tuple[int, int] | None = None,
        *,
        newest_first: bool,
        columns: Sequence[str] = (),
    ) -> Sequence[sql.RowMapping]:
        """Calls' whole rows, or some columns. `past` is the last seen's `started` and `seq`."""
        key = calls.c.started, calls.c.seq
        query = sql.select(*calls.c[tuple(columns)]) if columns else whole_rows(calls)
        query = query.where(*self.where(calls, _from(selection, past, newest_first)))
        if past is not None:
            later = calls.c.seq < big(past[1]) if newest_first else calls.c.seq > big(past[1])
            query = query.where((calls.c.started != big(past[0])) | later)
        query = query.order_by(*(each.desc() if newest_first else each for each in key))
        with self.snapshot() as connection:
            return connection.execute(query.limit(limit)).mappings().all()

    def find(
        self,
        connection: Connection,
        table: TableClause,
        condition: Condition,
        limit: int = 1,
        *,
        with_details: bool = True,
    ) -> list[Any]:
        """Stored calls or events, by a column with an index of its own."""
        query = whole_rows(table, with_details).where(self.by_other_index(table), condition)
        found = connection.execute(query.order_by(table.c.started).limit(limit)).mappings()
        return list(map(StoredCall if table is calls else StoredEvent, found))

    def _connected(self) -> Connection:
        with ExitStack() as on_error:
            connection = on_error.enter_context(self._database.connect_to_read())
            self._give_up_on_the_lost(connection)
            on_error.pop_all()
        return connection

    def _reused(self) -> Connection | None:
        """The idle connection, unless it is a parent process's, has been taken, or has died."""
        with suppress(IndexError, sql.exc.DBAPIError):
            if self._idle[-1][0] == os.getpid():
                _, connection = self._idle.pop()
                self._give_up_on_the_lost(connection)
                return connection
        return None

    def _give_up_on_the_lost(self, connection: Connection) -> None:
        """If the worker is alive after all, its next write puts the row right."""
        for table in (calls, events):
            silent = table.c.seen.between(0.0, self._clock.time() - LOST_AFTER)
            lost = silent & (table.c.status == "running") & self.by_other_index(table)
            if connection.execute(sql.select(table.c.id).where(lost).limit(1)).first():
                lasted = table.c.seen * 1000.0 - table.c.started * 0.001
                connection.execute(
                    sql.update(table).where(lost).values(status="error", duration_ms=lasted)
                )


def _close_own(idle: list[tuple[int, Connection]]) -> None:
    for pid, connection in idle:
        if pid == os.getpid():
            connection.close()


def whole_rows(table: TableClause, with_details: bool = True) -> Select[Any]:
    """`details` is null where there are none, and empty where they were not asked for."""
    wanted = details.c.data if with_details else sql.literal_column("''")
    found = sql.select(wanted).where(details.c.id == table.c.id).scalar_subquery()
    return sql.select(table, found.label("details"))


def _from(selection: Selection, past: tuple[int, int] | None, newest_first: bool) -> Selection:
    start, end = selection.start, selection.end
    if past is not None and newest_first:
        end = min(end, past[0] + 1)
    elif past is not None:
        start = max(start, past[0])
    return replace(selection, start=start, end=end)
