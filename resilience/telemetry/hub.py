"""The one stream of records, notices and events, taken off the caller's path to its observers."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from budgets.tracker import BudgetTracker
from resilience.core.events import Event, Notice
from resilience.core.process import Worker, renew_after_fork
from resilience.core.records import Span
from resilience.history.writer import open_writer
from resilience.store.namespace import Namespace
from resilience.telemetry.alerts import Alerts
from resilience.telemetry.lanes import Begun, Discarded, Lane
from resilience.telemetry.metrics.registry import watch
from resilience.telemetry.metrics.tally import tally_for
from resilience.telemetry.own_events import EventBlock, new_event

if TYPE_CHECKING:
    from resilience.gates.breakers import Breakers

log = logging.getLogger("resilience")

MAX_WAITING = 50_000
TICK = 0.05
SINK_PATIENCE = 5.0
"""Seconds that a flush waits for the sinks, all together."""

_BATCH = 2_000
_KEEP_TICKING = 2.0
_REPORT_EVERY = 1.0


class Consumer(Protocol):
    """Has a thread of its own for whatever is slow."""

    @property
    def dropped(self) -> int: ...
    def handle(self, items: list[Any]) -> None: ...
    def flush(self) -> object: ...
    def close(self) -> None: ...


class _Uncounted(NamedTuple):
    record: Span


class Telemetry:
    """`started`, `finished`, `discard` and `notice` never raise or wait, and suit a finalizer."""

    closed = False
    """Until the stack is next used."""

    def __init__(
        self,
        namespace: Namespace,
        *,
        budgets: BudgetTracker,
        breakers: "Breakers",
        sinks: Sequence[Any],
        alerts: Sequence[Any],
        history: Any,
        max_label_values: int,
    ) -> None:
        self.namespace, self.budgets, self.breakers = namespace, budgets, breakers
        self.tally = tally_for(namespace.name, max_label_values)
        self._lanes = [Lane(sink, self.tally) for sink in sinks]
        self._tracing = any(lane.traces for lane in self._lanes)
        self.alerts = Alerts(namespace, alerts, budgets.known) if alerts else None
        self.writer = open_writer(history, namespace.name, namespace.clock)
        named: dict[str, Consumer | None] = {"alerts": self.alerts, "history": self.writer}
        self._consumers = {k: v for k, v in named.items() if v is not None}
        self._worker = Worker("telemetry", self._step)
        renew_after_fork(self)
        watch(self)

    def start_afresh(self) -> None:
        self._waiting: deque[Any] = deque()
        self._running: dict[str, Span] = {}
        self._draining = threading.RLock()
        self._ticking = False
        self._active_at = self._reported_at = 0.0
        self._dropped = 0
        self._drops_counted = dict.fromkeys(("stream", *self._consumers), 0)

    def started(self, record: Span) -> None:
        """A call, a run or a timed event has begun."""
        self._running[record.id] = record
        if self._tracing:
            self._append(Begun(record, copy_context()))
        elif not self._ticking:
            self._wake()

    def discard(self, record: Span) -> None:
        """What began as a call was only a function around other calls."""
        self._running.pop(record.id, None)
        if self._tracing:
            self._append(Discarded(record))

    def finished(self, record: Span, counts: bool) -> None:
        """`counts` is False if a stack around this one counts the record in metrics and history."""
        if self._running.pop(record.id, None) is None and self._tracing:
            self._append(Begun(record, copy_context()))
        self._append(record if counts else _Uncounted(record))

    def notice(self, notice: Notice) -> None:
        """This process caused a change of state."""
        self._append(notice)
        self._worker.wake()  # An alert should not wait for the next tick.

    def emit(self, kind: str, name: str, data: Mapping[str, Any]) -> Event:
        event = new_event(self.namespace, kind, name, data)
        self.finished(event, True)
        return event

    def span(self, kind: str, name: str, data: Mapping[str, Any]) -> EventBlock:
        return EventBlock(self, kind, name, data)

    def drain(self) -> None:
        """Hand on all that is waiting now."""
        with self._draining:
            waiting = self._waiting
            left = len(waiting)
            while left > 0 and waiting:
                batch = [waiting.popleft() for _ in range(min(len(waiting), _BATCH))]
                left -= len(batch)
                self._hand_on(batch)
            self._count_drops()

    def flush(self) -> None:
        """What a call waits for, where the process may be frozen or killed once it returns."""
        self.drain()
        began = monotonic()
        marks = [lane.mark() for lane in self._lanes]
        if self.writer is not None:
            _guarded("history", self.writer.flush)
        for lane, mark in zip(self._lanes, marks, strict=True):
            with lane.leeway.until(began) as deadline:
                lane.wait_for(mark, deadline, deadline - began)
        if self.alerts is not None:
            self.alerts.wait_briefly(began)

    def finish(self) -> None:
        """What `stack.flush()` and an exit wait for."""
        self.drain()
        deadline = monotonic() + SINK_PATIENCE
        marks = [lane.mark() for lane in self._lanes]
        if self.writer is not None:
            self.writer.stop_resting()
        for name, consumer in self._consumers.items():
            _guarded(name, consumer.flush)
        for lane, mark in zip(self._lanes, marks, strict=True):
            lane.wait_for(mark, deadline, SINK_PATIENCE)

    def close(self) -> None:
        self._worker.stop(timeout=1)
        self._ticking, self.closed = False, True
        self.drain()
        for name, consumer in self._consumers.items():
            _guarded(name, consumer.close)
        for lane in self._lanes:
            lane.close()

    def _append(self, item: object) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(item)
        else:
            self._dropped += 1
        if not self._ticking:
            self._wake()

    def _wake(self) -> None:
        # Waking a thread for each call would cost more than the call, so it ticks under traffic.
        self._ticking, self.closed = True, False
        self._active_at = monotonic()
        self._worker.wake()

    def _step(self) -> float | None:
        now = monotonic()
        if self._waiting or self._running:
            self._active_at = now
        with self._draining:
            self.drain()
            if now - self._reported_at >= _REPORT_EVERY:
                self._reported_at = now
                self._report_running()
        self._ticking = False
        if self._waiting or self._running or now - self._active_at < _KEEP_TICKING:
            self._ticking = True
            return TICK
        return None

    def _report_running(self) -> None:
        spans = [each for each in self._running.copy().values() if not isinstance(each, Event)]
        if spans and self.writer is not None:
            _guarded("history", self.writer.running, spans)
        # No thread can start once Python is exiting, so the sinks' are started ahead of need.
        for lane in self._lanes:
            lane.wake()

    def _hand_on(self, batch: list[Any]) -> None:
        counted = seen = [item for item in batch if not isinstance(item, tuple)]
        if len(counted) < len(batch):
            batch = [item.record if type(item) is _Uncounted else item for item in batch]
            seen = [item for item in batch if not isinstance(item, tuple)]
        _guarded("metrics", self.tally.add, counted)
        if self.alerts is not None and seen:
            _guarded("alerts", self.alerts.handle, seen)
        if self.writer is not None and counted:
            _guarded("history", self.writer.handle, counted)
        for lane in self._lanes:
            lane.offer(batch if lane.traces else seen)

    def _count_drops(self) -> None:
        for queue, counted in self._drops_counted.items():
            total = self._dropped if queue == "stream" else self._consumers[queue].dropped
            if total > counted:
                self._drops_counted[queue] = total
                self.tally.dropped(queue, total - counted)


def _guarded(name: str, action: Callable[..., object], *args: object) -> None:
    """One observer's fault costs the others nothing."""
    try:
        action(*args)
    except Exception:
        log.exception("Recording %s failed.", name)
