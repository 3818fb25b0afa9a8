"""Delivers to one destination, on a thread of its own, so that a slow one delays no other."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import islice

from budgets.declared import Declared
from resilience.core.errors import StoreUnavailableError
from resilience.core.process import Worker, renew_after_fork
from resilience.store.namespace import Namespace
from resilience.telemetry.alerts import messages
from resilience.telemetry.alerts.alert import Alert
from resilience.telemetry.alerts.cursor import Cursor
from resilience.telemetry.alerts.destination import DeliveryError, Destination
from resilience.telemetry.leeway import Leeway

log = logging.getLogger("resilience")

POLL = 2.0
"""Seconds between looks at the log, for what other workers have left."""
DIGEST_ABOVE = 5
MAX_WAITING = 1000
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 60.0
FAILURES_WORTH_WAITING_FOR = 4

Budgets = Callable[[], Sequence[Declared]]

delivering = ContextVar("resilience_delivering", default=False)

# An idle courier ends with its stack. One that has work outlives it.
_busy: set["Courier"] = set()


class Courier:
    def __init__(self, namespace: Namespace, destination: Destination, budgets: Budgets) -> None:
        self.destination = destination
        self.cursor = Cursor(namespace, destination)
        self._namespace, self._budgets = namespace, budgets
        step = weakref.WeakMethod(self._step)
        self._worker = Worker("alerts", lambda: alive() if (alive := step()) else None)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.started = False
        self.stalled = False
        """Waiting for it has proved useless, until it next takes a message."""
        self._lock = threading.Lock()
        self._inbox: deque[Alert] = deque(maxlen=MAX_WAITING)
        self._own: deque[Alert] = deque()
        """Alerts that only this process knows of."""
        self.dropped = self._logged_drops = self._failures = 0
        self._not_before = 0.0
        self._leeway = Leeway(extra=self.destination.PACE)
        self._progress = threading.Condition()
        self._wakes = self._served = 0
        """No call waits for what the first `_served` wakes brought."""

    def add(self, alert: Alert) -> None:
        self.dropped += len(self._inbox) == MAX_WAITING
        self._inbox.append(alert)

    def wake(self) -> None:
        self.started = True
        self._wakes += 1
        _busy.add(self)
        self._worker.wake()

    def wait_briefly(self, began: float) -> None:
        """Wait for what this process has caused to be tried once."""
        wakes = self._wakes
        if self._served < wakes:
            with self._leeway.until(began) as deadline, self._progress:
                self._progress.wait_for(lambda: self._served >= wakes, deadline - time.monotonic())
            self._serve(wakes)

    def drain(self, deadline: float, unrenewed: bool = False) -> None:
        """Deliver until nothing waits, or until waiting longer is of no use."""
        while self._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            try:
                delay = self._round(unrenewed)
            finally:
                self._lock.release()
            if delay is None or self.stalled or time.monotonic() + delay >= deadline:
                return
            time.sleep(delay)

    def close(self) -> None:
        self.started = False
        self._worker.stop(timeout=1)
        self.cursor.close()
        _busy.discard(self)

    def _serve(self, wakes: int) -> None:
        with self._progress:
            self._served = max(self._served, wakes)
            self._progress.notify_all()

    def _step(self) -> float | None:
        wakes = self._wakes
        with self._lock:
            if not self.started:
                return None
            delay = self._round()
        if delay is None or self._failures:
            self._serve(wakes)
        if delay is not None:
            _busy.add(self)
            return delay
        _busy.discard(self)
        return POLL

    def _round(self, unrenewed: bool = False) -> float | None:
        """Send at most one message. Gives the seconds until the next round, or None if idle."""
        if (wait := self._not_before - time.monotonic()) > 0 and self._failures:
            return wait
        while self._inbox and len(self._own) < MAX_WAITING:
            self._own.append(self._inbox.popleft())
        entries: list[tuple[int, str]] = []
        budgets: Sequence[Declared] = ()
        if self._namespace.outage is None:
            try:
                wait, entries = self.cursor.take(bool(self._own), unrenewed)
                budgets = self._budgets() if entries else ()
            except StoreUnavailableError:
                entries = []  # The log keeps its notices, and our own alerts need no store.
                self.cursor.release(0)
            else:
                if wait:
                    return min(wait, 0.25)
        if not entries and not self._own:
            self._failures, self.stalled = 0, False
            return None
        if wait > 0:
            return wait
        pause = 0.0
        try:
            pause = self._deliver(entries, budgets)
        finally:
            self.cursor.release(pause)
        return 0.0

    def _deliver(self, entries: list[tuple[int, str]], budgets: Sequence[Declared]) -> float:
        """Send the oldest that waits, or a digest. Gives the pause that the fleet must keep."""
        destination = self.destination
        shared = [(n, alert) for n, entry in entries if (alert := self._wanted(entry, budgets))]
        own = list(islice(self._own, destination.DIGEST_SIZE))
        through = entries[-1][0] if entries else 0
        if not shared and not own:
            self.cursor.done = through
            return 0.0
        if destination.digest and len(shared) + len(own) > DIGEST_ABOVE:
            waiting = [*(alert for _, alert in shared), *own]
            alert = messages.digest(sorted(waiting, key=lambda each: each.time))
        elif shared and not (own and own[0].time < shared[0][1].time):
            (through, alert), own = shared[0], []
        else:
            through, alert, own = 0, own[0], own[:1]

        finished, pause = self._send(alert)
        if finished:
            self.cursor.done = max(self.cursor.done, through)
            for _ in own:
                self._own.popleft()
        return pause

    def _wanted(self, entry: str, budgets: Sequence[Declared]) -> Alert | None:
        kind = entry.split(" ", 2)[1]
        if kind not in self.destination.events:
            return None
        try:
            return messages.of_entry(entry, self._namespace.name, budgets)
        except (ValueError, LookupError, ArithmeticError):
            log.error("A %s notice in the store cannot be read, and is skipped.", kind)
            return None

    def _send(self, alert: Alert) -> tuple[bool, float]:
        """Whether the alert is dealt with, and the least pause before any worker's next post."""
        destination = self.destination
        pause, backoff = destination.PACE, 0.0
        token = delivering.set(True)
        try:
            destination.send(alert)
        except DeliveryError as error:
            self._failures += 1
            pause = max(pause, error.retry_after)
            if error.final or self._failures >= destination.ATTEMPTS:
                log.error(
                    "%s did not take an alert: %s. %s", destination.title, error, alert.summary
                )
                self._failures = 0
            else:
                backoff = min(FIRST_BACKOFF * 2 ** (self._failures - 1), LONGEST_BACKOFF)
                self.stalled |= self._failures >= FAILURES_WORTH_WAITING_FOR
                if self._failures == 1:
                    log.warning("%s failed, and will be tried again: %s.", destination.title, error)
        else:
            self._failures, self.stalled = 0, False
        finally:
            delivering.reset(token)
        if dropped := self.dropped - self._logged_drops:
            log.warning("%s fell behind: %d alerts were dropped.", destination.title, dropped)
            self._logged_drops += dropped
        self._not_before = time.monotonic() + max(pause, backoff)
        return not self._failures, pause
