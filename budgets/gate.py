"""What budgets, rate limits and breakers share: which calls they apply to, and by what labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar, Self

from pydantic import field_validator, model_validator

from budgets.labels import as_labels, label_name, label_value
from budgets.options import Options

Labels = Mapping[str, str]
LimitFunction = Callable[[Labels], Any]


@dataclass(slots=True)
class Line:
    """One check of one counter, as a gate's Lua reads it."""

    kind: str
    """Which Lua it is for."""
    family: str
    """With the values of the `per` labels, this names the counter."""
    per: tuple[str, ...]
    options: Sequence[object]
    gate: Any = None
    hand_set: str = "-"
    """Where to look for a limit that was set by hand."""
    since: float = -inf
    until: float = inf


class Gate(Options):
    """Decides, for every attempt and together with the other gates, whether it may be sent."""

    LIMITS: ClassVar[tuple[str, ...]]
    """The options that may be functions of the call's labels."""

    per: str | Sequence[str] | None = None
    only: Mapping[str, Any] = {}
    overrides: Mapping[str, Mapping[Any, Mapping[str, Any]]] = {}

    @field_validator("per")
    @classmethod
    def _check_per(cls, per: str | Sequence[str] | None) -> tuple[str, ...] | None:
        if per is None:
            return None
        return tuple(
            sorted({label_name(name) for name in ([per] if isinstance(per, str) else per)})
        )

    @field_validator("only")
    @classmethod
    def _check_only(cls, only: Mapping[str, Any]) -> dict[str, str]:
        try:
            return as_labels(only)
        except TypeError as error:
            raise ValueError(f"only takes one value for each label. {error}") from None

    @field_validator("overrides")
    @classmethod
    def _check_overrides(cls, overrides: Mapping[str, Mapping[Any, Any]]) -> dict[str, Any]:
        return {
            label_name(name): {label_value(name, key): dict(each) for key, each in table.items()}
            for name, table in overrides.items()
        }

    @model_validator(mode="after")
    def _check_variants(self) -> Self:
        for name, table in self.overrides.items():
            for value, changes in table.items():
                where = f"overrides[{name!r}][{value!r}]"
                if fixed := changes.keys() & {"per", "only", "overrides", "unit"}:
                    raise ValueError(f"{where} cannot change {fixed.pop()}: list a second gate.")
                try:
                    self.changed(overrides={}, **changes)
                except ValueError as error:
                    raise ValueError(f"in {where}, {error}") from None
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that it counts by."""
        return tuple(self.per or ())

    def selectors(self) -> dict[str, set[str]]:
        """The label values that change what this gate does."""
        values = {name: set(table) for name, table in self.overrides.items()}
        for name, value in self.only.items():
            values.setdefault(name, set()).add(value)
        return values

    def variant(self, labels: Labels) -> Self | None:
        """This gate as it applies to a call with these labels, or None if it does not."""
        if any(labels.get(name) != value for name, value in self.only.items()):
            return None
        changes: dict[str, Any] = {}
        for name, table in self.overrides.items():
            changes |= table.get(labels.get(name), {})
        return self.changed(overrides={}, **changes) if changes else self

    def functions(self) -> dict[str, LimitFunction]:
        return {name: limit for name in self.LIMITS if callable(limit := getattr(self, name))}

    def lines(self, endpoint: str, now: float) -> list[Line]:
        """What to check for an attempt. No limit is a function by now."""
        raise NotImplementedError

    def declarations(self) -> list[dict[str, Any]]:
        """Its limits as JSON values, for those who have the store but not the code.

        Declarations with one `id` are about one counter.
        """
        return []
