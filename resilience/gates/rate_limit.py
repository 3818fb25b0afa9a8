"""The `RateLimit` gate."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from budgets.gate import Gate, LimitFunction, Line
from budgets.labels import escape, scope_text
from budgets.options import Wait


def _not_a_flag(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_not_a_flag)] | LimitFunction | None


class RateLimit(Gate):
    """Keeps every rolling minute within its limits, across all workers.

    A call that does not fit waits its turn for up to `max_wait` seconds. Counters are kept for each
    endpoint and model, unless `per` says otherwise; `per=()` is one counter for everything.
    """

    LIMITS = ("rpm", "tpm", "input_tpm", "output_tpm", "concurrent")

    rpm: Count = None
    tpm: Count = None
    input_tpm: Count = None
    output_tpm: Count = None
    concurrent: Count = None
    count_cached: bool = True
    max_wait: Wait = 60.0

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if not self.model_fields_set & set(self.LIMITS):
            raise ValueError(f"give one of {', '.join(self.LIMITS)}, as in rpm=500.")
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        return ("model",) if self.per is None else tuple(self.per)

    @property
    def _id(self) -> str:
        return f"r:{self.count_cached:d}:{scope_text(self.only)}:{','.join(self.labels)}"

    def lines(self, endpoint: str, now: float) -> list[Line]:
        limits = (getattr(self, name) for name in self.LIMITS)
        options = (int(self.count_cached), *("-" if limit is None else limit for limit in limits))
        family = f"{self._id}:{escape(endpoint) if self.per is None else ''}"
        hand_set = "rate:" if self.labels else f"rate:{scope_text(self.only)}"
        return [Line("r", family, self.labels, options, self, hand_set)]

    def declarations(self) -> list[dict[str, Any]]:
        limits = {name: n for name in self.LIMITS if isinstance(n := getattr(self, name), int)}
        varies = bool(self.overrides or self.functions())
        facts = {"per": self.labels, "only": self.only, "limits": limits, "varies": varies}
        overrides = {
            label: {value: self._fixed_limits(changes) for value, changes in table.items()}
            for label, table in self.overrides.items()
        }
        return [{"id": self._id, "gate": "rate_limit", "overrides": overrides, **facts}]

    def _fixed_limits(self, changes: Mapping[str, Any]) -> dict[str, int | None]:
        variant = self.changed(overrides={}, **changes)
        limits = {name: getattr(variant, name) for name in self.LIMITS if name in changes}
        return {name: limit for name, limit in limits.items() if not callable(limit)}
