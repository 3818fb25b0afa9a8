"""What every destination has: a choice of events, and a way to send one alert."""

import hashlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, field_validator, model_validator

from budgets.money import usd
from budgets.options import Options, Period, suggest
from resilience.telemetry.alerts.alert import EVENTS, Alert

_THRESHOLDS = {"expensive_call": "cost_above", "slow_call": "duration_above"}


class DeliveryError(Exception):
    """An alert was not delivered. The message is in our own words, so it is safe to log."""

    def __init__(self, reason: str, *, final: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.final = final
        self.retry_after = retry_after


class Destination(Options):
    model_config = ConfigDict(hide_input_in_errors=True)

    ATTEMPTS: ClassVar[int]
    """How often a worker tries one message."""
    PACE: ClassVar[float] = 0.0
    """The least seconds between two messages from the fleet."""
    DIGEST_SIZE: ClassVar[int] = 100

    events: Sequence[str] = EVENTS
    cost_above: Decimal | None = None
    duration_above: Period | None = None
    digest: bool = True
    timeout: Period = 10.0

    @field_validator("events", mode="plain")
    @classmethod
    def _check_events(cls, given: Any) -> tuple[str, ...]:
        names = given if isinstance(given, list | tuple | set | frozenset) else [given]
        for name in names:
            if name not in EVENTS:
                # Anything but a word may be a secret in the wrong place.
                shown = name if isinstance(name, str) and name.isidentifier() else "that"
                raise ValueError(f"there is no event named {shown}. {suggest(shown, [*EVENTS])}")
        return tuple(name for name in EVENTS if name in names)

    @field_validator("cost_above", mode="plain")
    @classmethod
    def _check_cost(cls, cost: Any) -> Decimal | None:
        return None if cost is None else usd(cost, "cost_above")

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if self.events == EVENTS:
            return self
        for event, option in _THRESHOLDS.items():
            if event in self.events and getattr(self, option) is None:
                raise ValueError(f"the event {event} needs a threshold: give {option}=.")
        if not self.events and self.cost_above is None and self.duration_above is None:
            raise ValueError("events is empty, so nothing would be sent. Leave it out for all.")
        return self

    @property
    def title(self) -> str:
        """What logs and the command call it. It holds no secret."""
        raise NotImplementedError

    def address(self) -> str:
        """A hash that is the same in every worker that sends to this place."""
        raise NotImplementedError

    def send(self, alert: Alert) -> None:
        """Deliver one alert, or raise `DeliveryError`."""
        raise NotImplementedError


def fingerprint(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]
