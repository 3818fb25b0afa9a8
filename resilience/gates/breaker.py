"""The `Breaker` gate."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from budgets.gate import Gate, LimitFunction, Line
from budgets.labels import escape, scope_text
from budgets.options import Period
from resilience.core.events import Notice

log = logging.getLogger("resilience")

_STATE_AFTER = {
    "breaker_opened": "open",
    "breaker_half_open": "half-open",
    "breaker_closed": "closed",
}


class State(NamedTuple):
    """Stands in for pybreaker's state, for its listeners."""

    name: str

    def __str__(self) -> str:
        return self.name


class Circuit(NamedTuple):
    """Stands in for pybreaker's breaker, for its listeners."""

    name: str
    current_state: str
    fail_max: int | LimitFunction
    reset_timeout: float

    @property
    def state(self) -> State:
        return State(self.current_state)

    def __str__(self) -> str:
        return self.name


class Breaker(Gate):
    """Stops calling a model that keeps failing, for all workers, until one probe succeeds.

    It opens on `errors` failures in a row, or on `failure_rate` of at least ten calls, both
    `within` the window. `per` adds labels to the endpoint and model that it is kept by.
    """

    LIMITS = ("errors", "failure_rate")

    errors: Annotated[int, Field(ge=1, strict=True)] | LimitFunction = 5
    within: Period = 60.0
    cooldown: Period = 30.0
    failure_rate: Annotated[float, Field(gt=0, le=1, strict=True)] | LimitFunction | None = 0.5
    listeners: Sequence[Any] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        per = {*(self.per or ())}
        return tuple(sorted(per if "provider" in per else per | {"model"}))

    def lines(self, endpoint: str, now: float) -> list[Line]:
        within, cooldown = max(round(self.within * 1000), 1), round(self.cooldown * 1000)
        options = f"{self.errors} {within} {cooldown} {self.failure_rate or 2}"
        return [
            Line(
                "c", f"c:{escape(endpoint)}:{scope_text(self.only)}", self.labels, (options,), self
            )
        ]

    def tell(self, method: str, model: str, state: str, *args: Any) -> None:
        """Call the listeners' method of this name, as pybreaker does."""
        circuit = Circuit(model, state, self.errors, self.cooldown)
        for listener in self.listeners:
            try:
                getattr(listener, method, lambda *_: None)(circuit, *args)
            except Exception as error:
                log.warning("A breaker listener's %s raised %s.", method, type(error).__name__)

    def notice(self, notice: Notice) -> None:
        if state := _STATE_AFTER.get(notice.kind):
            name = notice.scope.get("model") or notice.scope.get("provider", "")
            self.tell("state_change", name, state, State(notice.details["from"]), State(state))
