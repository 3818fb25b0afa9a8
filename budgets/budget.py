"""The `Budget` gate."""

from collections.abc import Sequence
from decimal import Decimal
from math import inf
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import ValidationInfo, field_validator, model_validator

from budgets.gate import Gate, LimitFunction, Line
from budgets.labels import scope_text
from budgets.ledger import Ledger, Unit, to_units
from budgets.money import usd
from budgets.periods import PERIODS, zone

Limit = int | float | Decimal | LimitFunction | None


class Budget(Gate):
    """Limits what is spent in each calendar period. A hard budget refuses; a soft one alerts.

    Only None is unlimited: a limit of 0 refuses every paid call.
    """

    LIMITS = PERIODS

    hourly: Limit = None
    daily: Limit = None
    weekly: Limit = None
    monthly: Limit = None
    total: Limit = None
    unit: Unit = "usd"
    enforcement: Literal["hard", "soft"] = "hard"
    warn_at: float | Sequence[float] | None = (0.8,)
    timezone: str | ZoneInfo = "UTC"
    on_store_error: Literal["refuse", "allow"] = "refuse"

    @field_validator(*PERIODS, mode="plain")
    @classmethod
    def _check_limit(cls, limit: Any, info: ValidationInfo) -> Any:
        return limit if limit is None or callable(limit) else usd(limit, str(info.field_name))

    @field_validator("warn_at")
    @classmethod
    def _check_levels(cls, given: float | Sequence[float] | None) -> tuple[float, ...]:
        levels = [given] if isinstance(given, int | float) else list(given or ())
        if not all(0 < level <= 1 for level in levels):
            raise ValueError(f"warn_at is a share of the limit, such as 0.8, not {given!r}.")
        return tuple(sorted(set(levels) - {1}))

    @field_validator("timezone", mode="plain")
    @classmethod
    def _check_timezone(cls, timezone: object) -> str:
        zone(str(timezone))
        return str(timezone)

    @model_validator(mode="after")
    def _check_periods(self) -> Self:
        if not self.model_fields_set & set(PERIODS):
            raise ValueError(f"give a limit for one of {', '.join(PERIODS)}, as in daily=100.")
        for period in PERIODS:
            limit = getattr(self, period)
            if self.unit != "usd" and isinstance(limit, Decimal) and limit != int(limit):
                raise ValueError(f"{period} must be a whole number of {self.unit}, not {limit}.")
        return self

    @property
    def hard(self) -> bool:
        return self.enforcement == "hard"

    def ledgers(self) -> list[Ledger]:
        """A period that is named is counted even if unlimited, so a later limit knows the spend."""
        only, timezone = scope_text(self.only), str(self.timezone)
        named = [period for period in PERIODS if period in self.model_fields_set]
        return [Ledger(self.unit, period, timezone, only, self.labels) for period in named]

    def lines(self, endpoint: str, now: float) -> list[Line]:
        unit: str = self.unit
        if unit == "calls" and {"model", "provider"} & {*self.labels, *self.only}:
            unit = "models"  # A call that falls back counts once for each model.
        assert isinstance(self.warn_at, tuple)
        levels, kind = [f"{level:.6g}" for level in (*self.warn_at, 1)], self.enforcement[0]
        lines = []
        for ledger in self.ledgers():
            family, start, end = ledger.family(now)
            amount = getattr(self, ledger.period)
            limit = "-" if amount is None else to_units(self.unit, amount)
            period = int(start), 0 if end == inf else int(end)
            options = (unit, kind, limit, f"{kind}{limit}", *period, levels[0], ",".join(levels))
            lines.append(Line("b", family, self.labels, options, self, ledger.hand_set, start, end))
        return lines

    def declarations(self) -> list[dict[str, Any]]:
        changes = [change for table in self.overrides.values() for change in table.values()]
        declared = {}
        for change in [*{tuple(c): c for c in changes}.values(), *_zones(changes), {}]:
            gate = self.changed(overrides={}, **change) if change else self
            for ledger in gate.ledgers():
                limit = getattr(self, ledger.period)
                declared[ledger] = {
                    "id": ledger.id,
                    "gate": "budget",
                    "ledger": ledger,
                    "limit": str(limit) if isinstance(limit, Decimal) else None,
                    "hard": self.hard,
                    "varies": callable(limit) or bool(changes),
                    "override": bool(change),
                }
        return list(declared.values())


def _zones(changes: list[Any]) -> list[Any]:
    return [change for change in changes if "timezone" in change]
