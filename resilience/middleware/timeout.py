"""The `Timeout` layer."""

from math import inf
from typing import Any, Self

from pydantic import model_validator

from budgets.options import Options, Period
from resilience.core.call import Call, Handler, Layer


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

    def bind(self) -> Layer:
        limits = (self.total, self.attempt, self.first_token, self.idle)
        total, attempt, first_token, idle = (limit or inf for limit in limits)

        async def timeout(call: Call, call_next: Handler) -> Any:
            inner, deadline = call.replace(), call.clock.monotonic() + total
            if deadline < call.deadline:
                inner.deadline = deadline
            if attempt < call.attempt_timeout:
                inner.attempt_timeout = attempt
            if first_token < call.first_token_timeout:
                inner.first_token_timeout = first_token
            if idle < call.idle_timeout:
                inner.idle_timeout = idle
            return await call_next(inner)

        return timeout
