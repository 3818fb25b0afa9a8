"""Takes records and notices off the caller's path, and hands them to those who observe."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from resilience.core.events import Notice
from resilience.core.process import Worker, renew_after_fork
from resilience.core.records import CallRecord, Span
from resilience.store.namespace import Namespace

log = logging.getLogger("resilience")


class Telemetry:
    """`started`, `finished`, `discard` and `notice` never raise, wait or lock."""

    def __init__(
        self,
        namespace: Namespace,
        *,
        budgets: Any,
        breakers: Any,
        sinks: Sequence[Any],
        alerts: Sequence[Any],
        history: Any,
        max_label_values: int,
    ) -> None:
        self._sinks = sinks
        self._worker = Worker("telemetry", self._step)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._waiting: deque[Span] = deque()
        self._lock = threading.RLock()
        self._ticking = False

    def started(self, record: Span) -> None:
        """A call or run has begun."""

    def discard(self, record: Span) -> None:
        """What began as a call was only a function around other calls."""

    def finished(self, record: Span, counts: bool) -> None:
        """`counts` is False if a stack around this one counts the record in metrics and history."""
        self._waiting.append(record)
        if not self._ticking:
            self._ticking = True
            self._worker.wake()

    def notice(self, notice: Notice) -> None:
        """This process caused a change of state."""

    def flush(self) -> None:
        with self._lock:
            while self._waiting:
                record = self._waiting.popleft()
                for sink in self._sinks if isinstance(record, CallRecord) else ():
                    try:
                        sink(record)
                    except Exception as error:
                        log.warning("A sink raised %s.", type(error).__name__)

    def close(self) -> None:
        self._worker.stop(timeout=1)
        self._ticking = False

    def _step(self) -> float | None:
        self._ticking = bool(self._waiting)
        busy = self._ticking or bool(self._waiting)
        self.flush()
        return 0.05 if busy else None
