"""Which of an attempt's time limits comes first, and what it means when one runs out."""

from math import inf
from time import monotonic

from resilience.core.call import Call
from resilience.core.errors import DeadlineExceededError
from resilience.core.failure import Failure
from resilience.core.watch import Watch

_WHAT_RAN_OUT = {
    "total": "the call's time was up",
    "attempt": "the attempt's time was up",
    "share": "half the time left had passed, and the rest is for a fallback",
    "first_token": "no content had come in time",
    "idle": "it had been silent for too long",
}


class Timing:
    streaming = False
    """Content has come."""
    _limit = "total"
    _ends = inf
    _ran_out = False

    def __init__(self, call: Call) -> None:
        self._call = call
        self.began = call.clock.monotonic()
        self.watch = Watch(user_code=call.route.user_code)
        self.unlimited = call.deadline == call.attempt_timeout == call.idle_timeout == inf

    def arm(self, silent_for: float = 0.0) -> Watch:
        """Set the watch for the next wait."""
        call, now = self._call, self._call.clock.monotonic()
        limit, ends = "total", call.deadline
        if self.began + call.attempt_timeout < ends:
            limit, ends = "attempt", self.began + call.attempt_timeout
        if self.streaming:
            if now + call.idle_timeout - silent_for < ends:
                limit, ends = "idle", now + call.idle_timeout - silent_for
        else:
            if call.share < ends:
                limit, ends = "share", call.share
            if call.stream and self.began + call.first_token_timeout < ends:
                limit, ends = "first_token", self.began + call.first_token_timeout
        self._limit, self._ends = limit, ends
        self.watch.due = ends if not call.clock.virtual else monotonic() + ends - now
        return self.watch

    def start_streaming(self) -> None:
        self.streaming, self.watch.due = True, inf

    def leave_to_requests(self, deadline: float) -> None:
        """A function makes requests that have these limits themselves. Keep only a backstop."""
        limits = ("share", "attempt_timeout", "first_token_timeout", "idle_timeout")
        self._call = self._call.replace(deadline=deadline, **dict.fromkeys(limits, inf))
        self.arm()

    def understand(self, raised: BaseException) -> tuple[BaseException, Failure]:
        """The error to raise in place of what a wait raised, and what it means."""
        failure = self._call.failure(raised)
        interrupted = failure.kind in ("timeout", "connection") or self.watch.fired
        if not (isinstance(raised, Exception) and interrupted and self.watch.ran_out()):
            return raised, failure
        self._ran_out = True
        error = DeadlineExceededError(
            f"Stopped waiting for {self._call.model or 'the function'} after "
            f"{self._ends - self.began:.3g} s: {_WHAT_RAN_OUT[self._limit]}.",
            limit=self._limit,
        )
        # A model that had only the scraps of its share is not to blame for running out of them.
        scraps = self._limit == "share" and self._ends - self.began < self._call.share_length / 2
        kind = "deadline" if self._limit == "total" or scraps else "timeout"
        return error, Failure(kind, maybe_billed=failure.maybe_billed or self.watch.fired)

    async def catch_up(self) -> None:
        """Bring the clock to the limit that ran out: a test clock stood still during the wait."""
        if self._ran_out and (behind := self._ends - self._call.clock.monotonic()) > 0:
            await self._call.port.sleep(self._call.clock, behind)
