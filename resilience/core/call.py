"""A call on its way through the layers."""

from collections.abc import Awaitable, Callable, Mapping
from math import inf
from typing import TYPE_CHECKING, Any, Self

from budgets.prices import Prices
from resilience.core.clock import Clock
from resilience.core.errors import (
    DeadlineExceededError,
    MissingLabelError,
    RefusedError,
    StoreUnavailableError,
    UnknownPriceError,
    UnsuitableTargetError,
)
from resilience.core.failure import Failure, causes
from resilience.core.format import Request
from resilience.core.port import Port
from resilience.core.records import AttemptRecord, CallRecord
from resilience.core.route import Route, Target

if TYPE_CHECKING:
    from resilience.engine.function_attempt import FunctionAttempt
    from resilience.engine.runs import Run

_OWN_KINDS: dict[type, str] = {
    DeadlineExceededError: "deadline",
    MissingLabelError: "invalid",
    StoreUnavailableError: "refused_store",
    UnknownPriceError: "refused_price",
    UnsuitableTargetError: "refused_unsuitable",
}


class Progress:
    """What all the attempts of one call share."""

    error: BaseException | None = None
    failure: Failure | None = None
    """How `error`, the latest, was understood."""
    provider_error: BaseException | None = None
    first_refusal: BaseException | None = None
    given_up: BaseException | None = None
    """An error that an inner layer or stack has retried enough."""
    tried_inside: frozenset[str] = frozenset()
    """Models that calls inside a function have been through."""
    targets: tuple[tuple[int, str], ...] = ()
    """The fallbacks gone to, each with the number of attempts before it."""
    waited = 0.0
    """Seconds slept since the last attempt."""
    queued = 0.0
    """Seconds spent waiting at rate limits since the last attempt."""
    admitted_models: tuple[str, ...] = ()
    superseded = False
    """The call is a function's, and requests were seen inside it."""
    latest_inner: CallRecord | None = None
    open = 1
    """The call itself and its streams: it ends when the last of them does."""

    def __init__(self, on_end: "Callable[[Progress, BaseException | None], None]") -> None:
        self._on_end = on_end

    def part_ended(self, error: BaseException | None) -> None:
        self.open -= 1
        if not self.open:
            self._on_end(self, error)
            # An error's traceback leads back here, and that cycle would keep requests in memory.
            if self.error is not None:
                self.error = self.provider_error = self.first_refusal = self.given_up = None


class Call:
    """What a layer receives. To change it for the layers inside, pass on `call.replace(...)`."""

    deadline = inf
    """When the whole call must end, by `clock.monotonic()`."""
    share = inf
    """When this model must have sent content, for a fallback to have time."""
    share_length = 0.0
    lowered_cap = 0
    """An output cap that a budget has put in the request already."""
    attempt_timeout = first_token_timeout = idle_timeout = inf
    target: Target | None = None
    """Set when this is a fallback."""
    has_fallback = False
    tried: frozenset[str] = frozenset()
    """Models that an outer Fallback has been through."""
    estimate: Any = None
    runs: "tuple[Run, ...]" = ()
    outer: "FunctionAttempt | None" = None
    """The decorated function that this call is made in."""

    record: CallRecord
    progress: Progress
    labels: Mapping[str, str]
    clock: Clock
    prices: Prices

    def __init__(
        self, route: Route, model: str, request: Request, port: Port, stream: bool = False
    ) -> None:
        self.route = route
        self.model = str.__str__(model)  # A member of a str Enum prints as its name.
        self.request = request
        """The request's parameters. Never change them in place: they are the caller's."""
        self.port = port
        self.stream = stream

    def replace(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__ | changes
        return changed

    async def sleep(self, seconds: float) -> None:
        """Wait, in the way that suits this call: sync or async, real clock or test clock."""
        self.progress.waited += seconds
        await self.port.sleep(self.clock, seconds)

    def time_left(self) -> float:
        """Seconds in which this model may still be tried."""
        return min(self.deadline, self.share) - self.clock.monotonic()

    def failure(self, error: BaseException) -> Failure:
        """How an error is understood."""
        if error is self.progress.error and self.progress.failure is not None:
            return self.progress.failure
        if not isinstance(error, Exception):
            return Failure("cancelled", maybe_billed=True)
        # A framework inside a decorated function may wrap our errors in its own.
        for cause in causes(error):
            if isinstance(cause, RefusedError):
                return Failure("capped" if cause.reason == "capped" else f"refused_{cause.gate}")
            if isinstance(cause, DeadlineExceededError):
                return Failure("deadline" if cause.limit == "total" else "timeout")
            if type(cause) in _OWN_KINDS:
                return Failure(_OWN_KINDS[type(cause)])
            if cause.__cause__ is None:
                break
        return self.route.failure(error)

    def note_failure(self, attempt: AttemptRecord, error: BaseException, failure: Failure) -> None:
        progress = self.progress
        progress.error, progress.failure = error, failure
        mark_failed(attempt, error, failure)
        if attempt.short_circuited:
            progress.first_refusal = progress.first_refusal or error
        else:
            progress.provider_error = error

    def __repr__(self) -> str:
        return f"<Call {self.model}>"


def mark_failed(attempt: AttemptRecord, error: BaseException, failure: Failure) -> None:
    attempt.error_class, attempt.error_kind = type(error).__name__, failure.kind
    attempt.http_status = failure.status
    attempt.request_id = failure.request_id or attempt.request_id
    attempt.error = describe(error, failure)
    if failure.kind.startswith("refused_"):
        attempt.short_circuited_by = failure.kind.removeprefix("refused_")


def describe(error: BaseException, failure: Failure) -> str:
    """An error in words that are safe to keep: only our own messages are quoted."""
    name = type(error).__name__
    if isinstance(error, RefusedError) or type(error) in _OWN_KINDS:
        return f"{name}: {error}"
    return " ".join(str(part) for part in (name, failure.status, failure.code) if part)


Handler = Callable[[Call], Awaitable[Any]]
Layer = Callable[[Call, Handler], Awaitable[Any]]
"""`async def layer(call, call_next)`: gives the reply, usually `await call_next(call)`."""
