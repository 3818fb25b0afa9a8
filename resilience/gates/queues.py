"""Where calls wait their turn at a counter. Only the first in line asks the store again."""

import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from time import monotonic

from resilience.core.port import Port
from resilience.core.process import renew_after_fork


class Queue(deque["Turn"]):
    moved_at = -inf
    """When a call last left it admitted."""


class Queues:
    """The queues of this process, by counter and then by the limits that their calls have."""

    def __init__(self) -> None:
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.lock = threading.RLock()
        self.by_counter: dict[str, dict[str, Queue]] = {}

    def first_in_use(self, place: str, plan: str) -> int | None:
        """The index of a line of the plan at which others are waiting already."""
        for index, line in enumerate(plan.split("\n")):
            if line in self.by_counter.get(_counter(place, line), ()):
                return index
        return None

    def nudge(self, place: str, plan: str) -> None:
        """An attempt has settled, which may have made room at its counters."""
        with self.lock:
            for line in plan.split("\n"):
                for queue in self.by_counter.get(_counter(place, line), {}).values():
                    queue[0].ring()


def _counter(place: str, line: str) -> str:
    _, key, _ = line.split("\0", 2)
    return f"{place} {key}"


queues = Queues()


class Turn:
    """A place in a queue."""

    def __init__(self, place: str, line: str) -> None:
        self.line = line
        self._counter = _counter(place, line)
        self._bell: Future[None] = Future()
        with queues.lock:
            self.queue = queues.by_counter.setdefault(self._counter, {}).setdefault(line, Queue())
            self.queue.append(self)

    @property
    def is_first(self) -> bool:
        return self.queue[0] is self

    def ring(self) -> None:
        if not self._bell.done():
            self._bell.set_result(None)

    async def wait(self, port: Port, seconds: float) -> None:
        """Until this turn comes, a call at the counter settles, or the time is up."""
        await port.wait(self._bell, seconds)
        with queues.lock:
            self._bell = Future()

    def leave(self, admitted: bool) -> None:
        with queues.lock, suppress(KeyError):  # A forked child has none of its parent's queues.
            was_first = self.is_first
            self.queue.remove(self)
            if admitted:
                self.queue.moved_at = monotonic()
            if self.queue:
                if was_first:
                    self.queue[0].ring()
                return
            del queues.by_counter[self._counter][self.line]
            if not queues.by_counter[self._counter]:
                del queues.by_counter[self._counter]
