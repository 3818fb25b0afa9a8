"""Lets identical calls, on any threads and event loops, share one request."""

import threading
from concurrent.futures import Future
from contextvars import ContextVar
from time import monotonic

from resilience.core.call import Call
from resilience.core.errors import DeadlineExceededError
from resilience.core.process import renew_after_fork

LONGEST_WAIT = 600.0
"""Seconds after which a call stops waiting for another, whose event loop may have stopped."""

leading: ContextVar[tuple["Flight", ...]] = ContextVar("resilience_leading", default=())


class Flight:
    """One call's look in the store and its request, for which the others wait."""

    entry: str | None = None
    """The reply, if it can be shared."""
    fell_back = False
    error: type[BaseException] | None = None

    def __init__(self, cache: object) -> None:
        self.cache = cache
        self._thread = threading.get_ident()
        self._landed: Future[None] = Future()
        self._landed.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def land(self) -> None:
        if not self._landed.done():
            self._landed.set_result(None)

    async def wait(self, call: Call) -> bool:
        """True once it has landed. False if the call had better go on alone."""
        blocks_leader = not call.port.is_async and self._thread == threading.get_ident()
        if blocks_leader or self in leading.get():
            return self._landed.done()
        left, began = call.time_left(), monotonic()
        await call.port.wait(self._landed, max(min(left, LONGEST_WAIT), 0))
        if self._landed.done() or left > LONGEST_WAIT:
            return self._landed.done()
        raise DeadlineExceededError(
            f"Stopped waiting for an identical call to {call.model} after "
            f"{monotonic() - began:.3g} s: the call's time was up.",
            limit="total" if call.deadline <= call.share else "share",
        )


class _Flights:
    def __init__(self) -> None:
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.by_key: dict[str, Flight] = {}


flights = _Flights()
"""Of all the stacks in this process."""
