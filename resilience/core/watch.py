"""A time limit on waiting for a provider."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from math import inf
from time import monotonic
from typing import Any

_TIMER_SLACK = 0.002


class Watch:
    """Ends a wait at `due`, in real monotonic time. One watch serves all the waits of an attempt.

    A task is cancelled by a timer. Blocking code is never interrupted: the network reads of the
    SDKs that we know ask `seconds_left` instead.
    """

    due = inf
    waiting = False
    fired = False
    _task: "asyncio.Task[Any] | None" = None
    _timer: asyncio.TimerHandle | None = None
    _timer_due = inf

    def __init__(self, *, user_code: bool) -> None:
        self.user_code = user_code

    def ran_out(self) -> bool:
        """Whether the wait that just failed did so because its time was up."""
        return self.fired or (not self.user_code and monotonic() >= self.due - _TIMER_SLACK)

    def over(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Make a blocking call, whose network reads will ask this watch."""
        token = current_watch.set(self)
        self.waiting = True
        try:
            return function(argument)
        finally:
            self.waiting = False
            current_watch.reset(token)

    async def over_awaited(self, function: Callable[[Any], Awaitable[Any]], argument: Any) -> Any:
        """Await a call, and cancel this task if it is still waiting when the time is up."""
        task = self._task = asyncio.current_task()
        assert task is not None
        # A stream moves `due` with every chunk. Its timer is set again only when it rings early.
        if self.due < self._timer_due:
            self._set_timer(task.get_loop())
        cancels, token = task.cancelling(), current_watch.set(self)
        self.waiting = True
        try:
            return await function(argument)
        except asyncio.CancelledError:
            if self.fired and task.cancelling() == cancels + 1:
                raise TimeoutError from None
            raise
        finally:
            self._task, self.waiting = None, False
            if self.fired:
                task.uncancel()
            # A task that is destroyed while pending is unwound in some other context.
            if current_watch.get() is self:
                current_watch.reset(token)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        self.stop()
        self._timer_due = self.due
        # In the call's own context the timer would keep the whole call alive until it was due.
        self._timer = loop.call_later(self.due - monotonic(), self._ring, loop, context=Context())

    def _ring(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timer_due = inf
        if self._task is None or self.due == inf:
            return
        if monotonic() < self.due - _TIMER_SLACK:
            self._set_timer(loop)
        else:
            self.fired = True
            self._task.cancel()


current_watch: ContextVar[Watch | None] = ContextVar("resilience_watch", default=None)


def is_sending() -> bool:
    """Whether this code runs inside a request that a stack has admitted already."""
    watch = current_watch.get()
    return watch is not None and watch.waiting and not watch.user_code


def seconds_left() -> float:
    """How long the request that is being sent may still wait for the network."""
    watch = current_watch.get()
    if watch is None or not watch.waiting or watch.user_code:
        return inf
    return watch.due - monotonic()
