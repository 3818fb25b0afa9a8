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
    _limit = "total"
    _ends = inf
    """The limit that comes first, apart from `idle`."""
    _idle = _wait_ends = inf
    _streaming = _ran_out = False

    def __init__(self, call: Call) -> None:
        self._call = call
        self._virtual = call.clock.virtual
        self.began = call.clock.monotonic()
        self.watch = Watch(user_code=call.route.user_code)

    def arm(self) -> Watch:
        """Set the watch for the wait for a reply, or for a stream's first content."""
        call = self._call
        limit, ends = "total", call.deadline
        if self.began + call.attempt_timeout < ends:
            limit, ends = "attempt", self.began + call.attempt_timeout
        if self._streaming:
            self._idle = call.idle_timeout
        else:
            if call.share < ends:
                limit, ends = "share", call.share
            if call.stream and self.began + call.first_token_timeout < ends:
                limit, ends = "first_token", self.began + call.first_token_timeout
        self._limit = limit
        self._ends = self._wait_ends = ends
        self.watch.due = monotonic() + ends - call.clock.monotonic() if self._virtual else ends
        return self.watch

    def start_streaming(self) -> None:
        self._streaming = True
        self.arm()

    def next_wait(self, silent_for: float) -> float:
        """Set the watch for a stream's next chunk and give the time, or raise if none is left."""
        now = self._call.clock.monotonic() if self._virtual else monotonic()
        ends = now + self._idle - silent_for
        self._wait_ends = ends = ends if ends < self._ends else self._ends
        self.watch.due = monotonic() + ends - now if self._virtual else ends
        if ends <= now:
            raise TimeoutError
        return now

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
        if self._wait_ends < self._ends:
            self._limit, self._ends = "idle", self._wait_ends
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
