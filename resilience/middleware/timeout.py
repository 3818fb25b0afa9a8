"""The `Timeout` layer."""

from typing import Any, Self

from pydantic import model_validator

from budgets.options import Options, Period
from resilience.core.call import Call, Handler


class Timeout(Options):
    """Limits how long a call may take, in seconds.

    `total` covers all attempts, waits and the reading of a stream, and `attempt` one request. For
    streams, `first_token` limits the wait for the first content and `idle` each later wait.
    """

    total: Period | None = None
    attempt: Period | None = None
    first_token: Period | None = None
    idle: Period | None = None

    @model_validator(mode="after")
    def _check_any(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give one of total, attempt, first_token or idle, as in total=120.")
        return self

    async def __call__(self, call: Call, call_next: Handler) -> Any:
        inner = call.replace()
        if self.total:
            inner.deadline = min(call.deadline, call.clock.monotonic() + self.total)
        if self.attempt:
            inner.attempt_timeout = min(call.attempt_timeout, self.attempt)
        if self.first_token:
            inner.first_token_timeout = min(call.first_token_timeout, self.first_token)
        if self.idle:
            inner.idle_timeout = min(call.idle_timeout, self.idle)
        return await call_next(inner)
