"""The errors that the stack itself raises."""

from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, Self

import pybreaker

from resilience.core.records import CallRecord


class ResilienceError(Exception):
    """The base of our errors. `record` is the record of the call that failed, if there was one."""

    record: CallRecord | None = None

    def __init__(self, message: str, **details: Any) -> None:
        Exception.__init__(self, message)
        self.__dict__.update(details)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class DeadlineExceededError(ResilienceError, TimeoutError):
    """Time ran out. `limit` is "total", "attempt", "first_token", "idle" or "share"."""

    limit = "total"


class StreamInterruptedError(ResilienceError):
    """A stream ended before the provider had finished it."""

    @classmethod
    def also(cls, cause: Exception, message: str) -> Self:
        """An error that is of the cause's class too, so that handlers of either catch it."""
        both = _interrupted_and(type(cause))  # type: ignore[arg-type]
        error: Self = both.__new__(both)
        error.__dict__.update(cause.__dict__)
        error.args = (message,)
        error.__cause__ = cause
        return error


@cache
def _interrupted_and(cause: type[Exception]) -> Any:
    def reduce(error: StreamInterruptedError) -> tuple[Any, ...]:
        # An SDK's errors hold live connections, so only our side of this one travels.
        if cause is DeadlineExceededError:
            return StreamInterruptedError.also, (error.__cause__, str(error)), error.__dict__
        return StreamInterruptedError, error.args, {"record": error.record}

    members = {"__reduce__": reduce, "__module__": __name__}
    return type(StreamInterruptedError.__name__, (StreamInterruptedError, cause), members)


class UnknownPriceError(ResilienceError, ValueError):
    """A model has no price, and a hard USD budget applies to it."""


class MissingLabelError(ResilienceError, ValueError):
    """A call lacks a label that a gate counts by."""


class UnsuitableTargetError(ResilienceError):
    """A fallback target cannot honour a request, and is skipped."""


class StoreUnavailableError(ResilienceError):
    """The store cannot be reached or written."""

    worth_repeating = False
    """A held connection turned out to be closed, and a new one may well work."""


class RefusedError(ResilienceError):
    """A gate refused the attempt. Nothing was sent, and nothing was consumed."""

    gate = ""
    scope: Mapping[str, str] = MappingProxyType({})
    """The labels of the counter that refused."""
    limit: Any = None
    reason = ""
    retry_after: float | None = None
    """Seconds until the same call may pass; None if waiting will not help."""


class BudgetExceededError(RefusedError):
    """A hard budget has no room for the call, or had room only for a part of its reply."""

    gate = "budget"
    response: Any = None
    """The paid-for reply, when it was cut short by the output cap that the budget set."""


class RateLimitExceededError(RefusedError):
    """A rate limit, ours or the provider's, would make the call wait too long."""

    gate = "rate_limit"


class CircuitOpenError(RefusedError, pybreaker.CircuitBreakerError):
    """The model's breaker is open, or the model is paused for a billing or key failure."""

    gate = "breaker"


class FailedReplyError(ResilienceError):
    """A reply with status 200 that reports a failure.

    Layers see it as an error. If nothing better comes, the caller gets `reply`, as from the SDK.
    """

    reply: Any = None
