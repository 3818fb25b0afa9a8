"""`stack.history`: the stored calls of a namespace."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

import sqlalchemy as sql

from budgets.threads import in_thread
from resilience.history import upkeep
from resilience.history.errors import HistoryUnavailableError, NotInHistoryError
from resilience.history.export import ExportFormat, export
from resilience.history.plain import column_text
from resilience.history.reader import Reader, calls, events, filled, whole_rows
from resilience.history.replay import Replay, replay
from resilience.history.reports import Reports
from resilience.history.rows import DETAILS, EVENTS
from resilience.history.selection import Selection, whole
from resilience.history.stored import StoredCall, StoredEvent
from resilience.history.trace import Node, trace

if TYPE_CHECKING:
    from resilience.stack import Stack
    from resilience.telemetry.hub import Telemetry

MAX_LISTED = 10_000
_PAGE = 500
_OF_EVENTS = {"status", "agent", "version", "tenant"}


class Calls(Reports):
    """Narrow it with filters, then list, iterate over or report on it."""

    def __init__(self, stack: "Stack", telemetry: "Telemetry") -> None:
        writer, namespace = telemetry.writer, telemetry.namespace
        if writer is None:
            raise HistoryUnavailableError("History is turned off.")

        def flush() -> None:
            telemetry.drain()
            writer.flush()

        self._stack, self._telemetry = stack, telemetry
        self.location = writer.database.name
        """The database, without any password."""
        self._selection, self._clock = Selection(), namespace.clock
        self._reader = Reader(writer.database, namespace.name, namespace.clock, flush)

    @property
    def namespace(self) -> str:
        return self._telemetry.namespace.name

    def latest(self, limit: int = 100, *, before: str | None = None) -> list[StoredCall]:
        """Newest first. For the next page, give the last call's id as `before`."""
        past = None
        if before is not None:
            row = self._row(before)
            past = row["started"], row["seq"]
        limit = whole(limit, "limit", MAX_LISTED)
        found = self._reader.page(self._selection, limit, past, newest_first=True)
        return [StoredCall(row) for row in found]

    def __iter__(self) -> Iterator[StoredCall]:
        """All of them, oldest first, in flat memory."""
        for page in self._pages(_PAGE):
            yield from map(StoredCall, page)

    def get(self, id: str) -> StoredCall:
        return StoredCall(self._row(id))

    def trace(self, id: str) -> Node:
        """The whole tree that a call, a run or an event is in. A run's own `id` will do too."""
        return trace(self._reader, str(id))

    def events(self, kind: str | None = None, limit: int = 100) -> list[StoredEvent]:
        """Runs, notices, tools and other events, newest first."""
        if not self._fits_events():
            raise ValueError("Events can be filtered by period, status, agent, version and tenant.")
        query = whole_rows(events).where(*self._reader.where(events, self._selection))
        if kind is not None:
            query = query.where(events.c.kind == column_text(kind))
        query = query.order_by(events.c.started.desc(), events.c.id.desc())
        with self._reader.snapshot() as connection:
            found = connection.execute(query.limit(whole(limit, "limit", MAX_LISTED)))
            return [StoredEvent(row) for row in found.mappings()]

    def event(self, id: str) -> StoredEvent:
        with self._reader.snapshot() as connection:
            found = self._reader.find(connection, events, events.c.id == column_text(str(id)))
        if not found:
            raise NotInHistoryError(f"Namespace {self.namespace!r} has no event {id!r:.80}.")
        event: StoredEvent = found[0]
        return event

    def export(self, file: TextIO, format: ExportFormat = "jsonl", *, content: bool = False) -> int:
        """Write a row a call, and say how many. `content` adds stored requests and replies."""
        return export(self, file, format, content)

    def replay(self, id: str, *, model: str | None = None, client: Any = None) -> Replay:
        """Send a stored request again, with its labels, through this stack's layers and gates."""
        return replay(
            self._stack,
            self.get(id),
            model,
            client,
            lambda event: self._telemetry.finished(event, True),
        )

    def replays(self, id: str) -> list[str]:
        """The ids of a call's replays, oldest first."""
        original = self.get(id)
        links = (events.c.root_id == original.root_id) & filled(events.c.root_id)
        links &= events.c.kind == "replay"
        with self._reader.snapshot() as connection:
            found = self._reader.find(connection, events, links, MAX_LISTED)
        return [each.name for each in found if each.parent_id == original.id]

    def purge(self, *, details_only: bool = False) -> int:
        """Delete these calls, or just their details, and say how many. Their events go alike."""
        count, any_events = 0, False
        with self._reader.database() as database:
            for page in self._pages(upkeep.STEP, "started", "seq"):
                seqs = [row["seq"] for row in page]
                upkeep.delete_calls(database, seqs, details_only=details_only)
                count += len(page)
            while self._fits_events() and (ids := self._events_to_purge(details_only)):
                upkeep.delete_with_details(database, DETAILS if details_only else EVENTS, ids)
                any_events = True
            if count or any_events:
                upkeep.tidy(database)
        return count

    alatest = in_thread(latest)
    aget = in_thread(get)
    atrace = in_thread(trace)
    aevents = in_thread(events)
    aevent = in_thread(event)
    aexport = in_thread(export)
    areplay = in_thread(replay)
    areplays = in_thread(replays)
    apurge = in_thread(purge)

    def __repr__(self) -> str:
        return f"<Calls of {self.namespace!r} in {self.location}>"

    def _row(self, id: str) -> Any:
        query = whole_rows(calls).where(
            calls.c.id == column_text(str(id)), self._reader.by_other_index(calls)
        )
        with self._reader.snapshot() as connection:
            row = connection.execute(query).mappings().first()
        if row is None:
            raise NotInHistoryError(f"Namespace {self.namespace!r} has no call {id!r:.80}.")
        return row

    def _pages(self, size: int, *columns: str) -> Iterator[Any]:
        past, read = None, self._reader.page
        while page := read(self._selection, size, past, newest_first=False, columns=columns):
            yield page
            past = page[-1]["started"], page[-1]["seq"]

    def _fits_events(self) -> bool:
        return self._selection.among.keys() <= _OF_EVENTS and not self._selection.at_least

    def _events_to_purge(self, details_only: bool) -> list[str]:
        chosen = whole_rows(events, False).where(*self._reader.where(events, self._selection))
        found = chosen.subquery()
        query = sql.select(found.c.id).limit(upkeep.STEP)
        if details_only:
            query = query.where(found.c.details.is_not(None))
        with self._reader.snapshot() as connection:
            return list(connection.scalars(query))
