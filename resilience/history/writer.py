"""Takes records from the telemetry hub, and writes them in batches on a thread of its own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from resilience.core.clock import Clock
from resilience.core.events import Notice
from resilience.core.process import Worker, renew_after_fork
from resilience.core.records import CallRecord, Span
from resilience.history import totals, upkeep
from resilience.history.database import open_database
from resilience.history.options import History, resolve
from resilience.history.plain import column_text
from resilience.history.rows import CALLS, COLUMNS, EVENTS, Batch, Encoder, Row

log = logging.getLogger("resilience")

MAX_WAITING = 100_000
MAX_WAITING_BYTES = 100_000_000
FLUSH_SECONDS = 15.0
"""How long `flush` waits for a database that makes no progress."""
INTERVAL = 0.5
HEARTBEAT = 10.0
"""How often the rows of calls and runs in progress are renewed."""
_BATCH, _BATCH_BYTES = 4096, 8_000_000
_UPKEEP_INTERVAL = 3600.0


def open_writer(option: object, namespace: str, clock: Clock) -> "Writer | None":
    """None if history is off. It touches no file until there is something to write."""
    resolved = resolve(option)
    return None if resolved is None else Writer(*resolved, namespace, clock)


class Writer:
    def __init__(self, place: Path | str, options: History, namespace: str, clock: Clock) -> None:
        self.database = open_database(place)
        self._options, self._namespace, self._clock = options, namespace, clock
        self._encoder = Encoder(namespace, options)
        self._worker = Worker("history", self._step)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.dropped = 0
        """Records that this process could not store."""
        self._dropped_and_told = 0
        self._queueing, self._writing = threading.RLock(), threading.Lock()
        self._filling = Batch()
        self._waiting: deque[Batch] = deque()
        self._running: Sequence[Span] = ()
        self._open: dict[str, tuple[Span, float]] = {}
        """What is stored as running, and when it was."""
        self._ticking = False
        self._due = self._upkeep_due = self._rest_until = 0.0
        self._failures = self._writes = 0

    def handle(self, items: Iterable[Span | Notice]) -> None:
        with self._queueing:
            add, batch, has_room = self._encoder.add, self._filling, self._has_room()
            for item in items:
                if batch.count >= _BATCH or batch.size >= _BATCH_BYTES:
                    self._seal()
                    batch, has_room = self._filling, self._has_room()
                if not has_room:
                    self._drop(1, "too many are waiting for the database")
                    continue
                try:
                    add(item, batch)
                except Exception as error:
                    self._drop(1, f"reading one raised {type(error).__name__}")
            self._wake()

    def running(self, records: Iterable[Span]) -> None:
        """The calls and runs that are in progress."""
        # A decorated function that names no model may turn out to be no call.
        self._running = [each for each in records if getattr(each, "model", True)]
        if self._running:
            self._wake()

    def flush(self) -> None:
        """Write all that waits. If the database is away, it goes on waiting."""
        if not (self._filling.count or self._waiting or self._open):
            return None
        # After a slow failure, callers who flush at every call must not each wait as long.
        if time.monotonic() < self._rest_until and threading.main_thread().is_alive():
            return None
        began = time.monotonic()
        thread = threading.Thread(target=self._write, name="resilience-flush", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Some Pythons start no threads at exit.
            return self._write()
        writes = None
        while thread.is_alive() and writes != self._writes:
            writes = self._writes
            thread.join(FLUSH_SECONDS)
        if thread.is_alive():
            self._failed(TimeoutError("it does not answer"), began)

    def stop_resting(self) -> None:
        """The next flush tries even a database that has just failed, as it may be the last."""
        self._rest_until = 0.0

    def close(self) -> None:
        self.stop_resting()
        self.flush()
        self._worker.stop(timeout=1)
        self._ticking = False
        if self._writing.acquire(timeout=1):
            self.database.close()
            self._writing.release()

    def _has_room(self) -> bool:
        waiting = tuple(self._waiting)
        return (
            sum(each.count for each in waiting) < MAX_WAITING
            and sum(each.size for each in waiting) < MAX_WAITING_BYTES
        )

    def _seal(self) -> None:
        if self._filling.count:
            self._waiting.append(self._filling)
            self._filling = Batch()

    def _drop(self, count: int, why: str) -> None:
        if self.dropped == self._dropped_and_told:
            log.warning("The history is dropping records: %s.", why)
        self.dropped += count

    def _wake(self) -> None:
        with self._queueing:
            if not self._ticking:
                self._ticking, self._due = True, time.monotonic() + INTERVAL
                self._worker.wake()

    def _step(self) -> float | None:
        if (early := self._due - time.monotonic()) > 0:
            return early
        self._write()
        with self._queueing:
            more_upkeep = self._writes and time.monotonic() >= self._upkeep_due
            self._ticking = bool(self._filling.count or self._waiting or self._open or more_upkeep)
            return min(INTERVAL * 2 ** min(self._failures, 4), 5) if self._ticking else None

    def _write(self) -> None:
        if not self._writing.acquire(timeout=2 * FLUSH_SECONDS):
            return
        began = time.monotonic()
        try:
            self.database.load()
            began = time.monotonic()  # An import is no sign of a slow database.
            try:
                self._write_everything()
            except Exception:  # The connection may only have gone stale.
                if time.monotonic() - began > 1:
                    raise
                self._write_everything()
            self._failures, self._rest_until = 0, 0.0
        except Exception as error:
            self._failed(error, began)
        finally:
            self._writing.release()

    def _failed(self, error: Exception, began: float) -> None:
        why = self.database.explain(error).rstrip(".")
        if not threading.main_thread().is_alive():
            lost = self._filling.count + sum(each.count for each in tuple(self._waiting))
            log.warning("%s. The process is ending, and loses %d records.", why, lost)
        elif not self._failures:
            log.warning("%s. Records wait in memory.", why)
        self._failures += 1
        took = time.monotonic() - began
        self._rest_until = time.monotonic() + 10 * took if took > 0.25 else 0.0

    def _write_everything(self) -> None:
        self._write_running()
        with self._queueing:
            # During an outage, what arrives is left to fill whole batches.
            backlog = len(self._waiting)
        self._write_waiting(backlog)
        with self._queueing:
            if lost := self.dropped - self._dropped_and_told:
                self._dropped_and_told = self.dropped
                when, figures = self._clock.time(), {"records": lost}
                self.handle([Notice("history_dropped", when, self._namespace, details=figures)])
            self._seal()
        self._write_waiting(len(self._waiting))
        if self._writes and time.monotonic() >= self._upkeep_due:
            self._keep_up()

    def _write_waiting(self, batches: int) -> None:
        database = self.database
        for _ in range(batches):
            batch = self._waiting[0]
            try:
                with database.transaction():
                    ended = self._delete_ended()
                    for table, rows in batch.rows.items():
                        database.insert(table, COLUMNS[table], rows)
            except Exception as error:
                # These values can never be stored, and must not hold up the rest.
                if type(error).__name__ != "DataError":
                    raise
                self._drop(batch.count, "the database refuses their values")
            else:
                self._forget(ended)
            self._waiting.popleft()
            self._writes += 1
            totals.catch_up(database)

    def _write_running(self) -> None:
        """Rows in progress have a `seen` time, by which a reader tells that their worker died."""
        now, database = self._clock.time(), self.database
        fresh, self._running = self._running, ()
        for span in fresh:
            if span.status == "running":
                self._open.setdefault(span.id, (span, 0.0))
        spans = list(self._open.values())
        due = [s for s, seen in spans if s.status == "running" and abs(now - seen) >= HEARTBEAT]
        # What has ended is otherwise replaced in the transaction that stores its final row.
        orphans = not (self._filling.count or self._waiting) and self._ended()
        if not (due or orphans):
            return
        rows: dict[str, list[Row]] = {CALLS: [], EVENTS: []}
        for span in due:
            if isinstance(span, CallRecord):
                rows[CALLS].append((*self._encoder.call(span, Batch()), now))
            else:
                rows[EVENTS].append((*self._encoder.event(span, Batch()), now))
        with database.transaction():
            ended = self._delete_ended() if orphans else []
            for table, some in rows.items():
                upkeep.delete_ids(database, table, [row[0] for row in some], "seen IS NOT NULL")
                database.insert(table, (*COLUMNS[table], "seen"), some)
        self._forget(ended)
        self._open |= {span.id: (span, now) for span in due}

    def _ended(self) -> list[str]:
        return [name for name, (span, _) in self._open.items() if span.status != "running"]

    def _delete_ended(self) -> list[str]:
        ended = self._ended()
        for table in (CALLS, EVENTS):
            upkeep.delete_ids(self.database, table, ended, "seen IS NOT NULL")
        return ended

    def _forget(self, ended: list[str]) -> None:
        for name in ended:
            del self._open[name]

    def _keep_up(self) -> None:
        namespace = column_text(self._namespace)
        if not self._upkeep_due:
            upkeep.remember_retention(self.database, namespace, self._options)
        # A test's clock that was moved ahead must not expire what is still young.
        now = min(self._clock.time(), time.time())
        done = upkeep.expire(self.database, namespace, now) < upkeep.STEP
        self._upkeep_due = time.monotonic() + (_UPKEEP_INTERVAL if done else 0)
