"""Each sink has a queue and a thread of its own, so that a slow or failing one troubles nobody."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from inspect import iscoroutinefunction
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from budgets.options import OptionError
from resilience.core.events import Event
from resilience.core.process import Worker, renew_after_fork
from resilience.core.records import CallRecord, Span
from resilience.telemetry.leeway import Leeway
from resilience.telemetry.metrics.tally import Tally

log = logging.getLogger("resilience")

MAX_QUEUED = 50_000
_WARN_EVERY = 60.0


class Begun(NamedTuple):
    """For a tracer, which must know of a span before its children."""

    record: Span
    context: Context


class Discarded(NamedTuple):
    record: Span


class Tracer:
    """A sink that is also told when a span begins."""

    def begin(self, begun: Begun) -> None:
        raise NotImplementedError

    def discard(self, discarded: Discarded) -> None:
        raise NotImplementedError


class Lane:
    def __init__(self, sink: Any, tally: Tally) -> None:
        self._in_batches = hasattr(sink, "emit_batch")
        self._wants_events = self._in_batches or hasattr(sink, "emit")
        self._receive = getattr(sink, "emit_batch", None) or getattr(sink, "emit", sink)
        self._name = getattr(sink, "__qualname__", type(sink).__qualname__)
        _check(sink, self._receive, self._name)
        self._sink, self._tally = sink, tally
        self.traces = isinstance(sink, Tracer)
        self._warned_at = -inf
        self._worker = Worker("sink", self._step)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._queue: deque[list[Any] | threading.Event] = deque()
        # Each count has one writer, so they need no lock.
        self._offered = self._taken = self._flushed = 0
        self._busy_since = inf
        self.leeway = Leeway()
        self._delivering = threading.Lock()
        self._thread: threading.Thread | None = None

    def offer(self, items: list[Any]) -> None:
        if not self._wants_events:
            items = [item for item in items if isinstance(item, CallRecord)]
        room = MAX_QUEUED - (self._offered - self._taken)
        if len(items) > room:
            self._tally.dropped("sink", len(items) - room)
            self._warn("is too slow, and is missing events")
            items = items[:room]
        if items:
            self._offered += len(items)
            self._queue.append(items)
            self._worker.wake()

    def wake(self) -> None:
        if self._busy_since == inf:
            self._worker.wake()

    def mark(self) -> threading.Event | None:
        """Something that is set once the sink has had all that was offered, and is flushed."""
        in_the_sink = self._thread is threading.current_thread()
        if self._flushed == self._offered or in_the_sink:
            return None
        with suppress(IndexError):
            if isinstance(last := self._queue[-1], threading.Event):
                return last
        mark = threading.Event()
        self._queue.append(mark)
        self._worker.wake()
        return mark

    def wait_for(self, mark: threading.Event | None, deadline: float, patience: float) -> None:
        if mark is None:
            return
        has_thread = self._thread is not None and self._thread.is_alive()
        if not (has_thread or threading.main_thread().is_alive() or mark.wait(0.1)):
            self._deliver(deadline)  # Python is exiting, and has started no thread for it.
        # A sink that has hung is not waited for again.
        if not mark.wait(min(deadline, self._busy_since + patience) - monotonic()):
            self._warn("did not finish in time for a flush")

    def close(self) -> None:
        if not self._queue and self._offered == self._taken:
            self._worker.stop(timeout=1)

    def _step(self) -> None:
        self._thread = threading.current_thread()
        self._deliver(inf)

    def _deliver(self, deadline: float) -> None:
        if not self._delivering.acquire(blocking=False):
            return
        try:
            while self._queue and monotonic() < deadline:
                entry = self._queue.popleft()
                if isinstance(entry, threading.Event):
                    if hasattr(self._sink, "flush"):
                        self._call(self._sink.flush)
                    self._flushed = self._taken
                    entry.set()
                elif self._in_batches:
                    self._call(self._receive, [self._event(item) for item in entry])
                    self._taken += len(entry)
                else:
                    self._one_by_one(entry, deadline)
        finally:
            self._delivering.release()

    def _one_by_one(self, items: list[Any], deadline: float) -> None:
        for item in items:
            if type(item) is Begun:
                self._call(self._sink.begin, item)
            elif type(item) is Discarded:
                self._call(self._sink.discard, item)
            else:
                self._call(self._receive, self._event(item) if self._wants_events else item)
            self._taken += 1
            if monotonic() > deadline:
                return

    def _event(self, item: Any) -> Event:
        return Event.of(item, self._tally.namespace)

    def _call(self, action: Callable[..., object], *args: object) -> None:
        self._busy_since = monotonic()
        try:
            action(*args)
        except BaseException as error:
            self._tally.sink_failed()
            # The error's text may quote a key or a URL.
            self._warn(f"raised {type(error).__name__}")
        self._busy_since = inf

    def _warn(self, what: str) -> None:
        if monotonic() - self._warned_at >= _WARN_EVERY:
            self._warned_at = monotonic()
            log.warning("The sink %s %s.", self._name, what)


def _check(sink: object, receive: object, name: str) -> None:
    if isinstance(sink, type):
        raise OptionError(f"sinks takes objects, not classes: write {name}().")
    if not callable(receive):
        raise OptionError(
            f"A {name} is not a sink. Give a function that takes a CallRecord, or an object with "
            "an emit(event) method, such as JsonLinesSink(path)."
        )
    if iscoroutinefunction(receive) or iscoroutinefunction(type(receive).__call__):
        raise OptionError(f"The sink {name} is async. Sinks run on a thread: use a plain `def`.")
