"""The `Retry` layer."""

import random
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from budgets.options import Options, Wait
from resilience.core.call import Call, Handler, Layer
from resilience.core.failure import Failure, causes
from resilience.middleware.allowance import Allowance

MAX_ATTEMPTS = 1000
LONGEST_RETRY_AFTER = 120.0
"""A provider that asks for a longer wait, in seconds, is not waited for."""

_NEVER_RETRIED = ("refused_", "capped", "cancelled")
_jitter = random.SystemRandom()  # Forked workers, and seeded ones, must not retry in step.


class Retry(Options):
    """Repeats a request that failed for a passing reason.

    `attempts` counts the first. `on` is further exception classes to retry, or a function of the
    error that decides alone. In a wide outage only the `allowance` share of calls retry.
    """

    per_request: ClassVar[bool] = True

    attempts: Annotated[int, Field(ge=1, le=MAX_ATTEMPTS, strict=True)] = 3
    backoff: Literal["exponential", "linear", "constant"] = "exponential"
    base: Wait = 0.5
    max_delay: Wait = 8.0
    jitter: bool = True
    on: Any = ()
    allowance: Annotated[float, Field(ge=0, le=1, strict=True)] | None = 0.2
    wait: Callable[[Any], float] | None = None
    """A tenacity wait strategy, in place of `backoff`."""
    stop: Callable[[Any], bool] | None = None
    """A tenacity stop strategy. It replaces the default `attempts`."""

    @field_validator("on")
    @classmethod
    def _check_on(cls, on: Any) -> Any:
        if callable(on) and not isinstance(on, type):
            return on
        classes = tuple(on) if isinstance(on, list | tuple | set) else (on,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
            raise ValueError(f"on takes exception classes or a function of the error, not {on!r}.")
        return classes

    def bind(self, *, follow_client: bool = False) -> Layer:
        """The layer, with an allowance of its own. `follow_client` takes the client's attempts."""
        allowance = Allowance(1 if self.allowance is None else self.allowance)
        unlimited = self.stop is not None and "attempts" not in self.model_fields_set
        own_attempts = MAX_ATTEMPTS if unlimited else self.attempts
        timed = bool(self.stop or self.wait)

        async def retry(call: Call, call_next: Handler) -> Any:
            sent, began = 0, call.clock.monotonic() if timed else 0.0
            while True:
                try:
                    reply = await call_next(call)
                except Exception as error:
                    failure, first = call.failure(error), not sent
                    sent += failure.requests
                    most = call.route.retries + 1 if follow_client else own_attempts
                    delay = self._delay(call, error, failure, sent, began) if sent < most else None
                    if first and not failure.kind.startswith("refused_"):
                        allowance.count(call.model)
                    # A provider that says when to come back is pacing the retries itself.
                    if first and delay is not None and failure.retry_after is None:
                        delay = (
                            delay if allowance.take(call.model, call.clock.monotonic()) else None
                        )
                    if delay is None:
                        call.progress.given_up = error
                        raise
                else:
                    if sent:
                        allowance.refund(call.model)
                    else:
                        allowance.count(call.model)
                    return reply
                await call.sleep(delay)

        return retry

    def _delay(
        self, call: Call, error: Exception, failure: Failure, sent: int, began: float
    ) -> float | None:
        """How long to wait before the next attempt, or None if there should be none."""
        if not self._covers(call, error, failure):
            return None
        hint = failure.retry_after or 0.0
        if hint > (self.max_delay if call.has_fallback else LONGEST_RETRY_AFTER):
            return None
        state = _tenacity_state(call, error, sent, began) if self.wait or self.stop else None
        delay = max(self.wait(state) if self.wait else self._backoff(sent), hint)
        if state is not None and self.stop:
            state.upcoming_sleep = delay
            if self.stop(state):
                return None
        return delay if delay < call.time_left() else None

    def _covers(self, call: Call, error: Exception, failure: Failure) -> bool:
        given_up = call.progress.given_up
        if failure.kind.startswith(_NEVER_RETRIED) or any(e is given_up for e in causes(error)):
            return False
        if callable(self.on):
            by_state = type(self.on).__module__.startswith("tenacity")
            return bool(self.on(_tenacity_state(call, error, 1, 0.0) if by_state else error))
        usual = failure.treatment.retry if failure.should_retry is None else failure.should_retry
        return usual or isinstance(error, self.on)

    def _backoff(self, sent: int) -> float:
        steps = {"exponential": 2 ** min(sent - 1, 60), "linear": sent, "constant": 1}[self.backoff]
        delay: float = min(self.base * steps, max(self.max_delay, self.base))
        return _jitter.uniform(0, delay) if self.jitter else delay


def _tenacity_state(call: Call, error: Exception, sent: int, began: float) -> Any:
    from tenacity import RetryCallState, Retrying

    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = sent
    state.set_exception((type(error), error, error.__traceback__))
    state.start_time, state.outcome_timestamp = began, call.clock.monotonic()
    return state
