"""The base of every set of options: frozen, keyword-only and checked when built."""

from datetime import timedelta
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


class OptionError(ValueError, TypeError):
    """An option is unknown, or has a value that it cannot take."""


def _seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else value


Duration = float | timedelta

if TYPE_CHECKING:
    # An option takes any `Duration`, and holds a float.
    Wait: TypeAlias = Any
    Period: TypeAlias = Any
else:
    _SECONDS = BeforeValidator(_seconds), Field(allow_inf_nan=False, le=10**8)
    Wait = Annotated[float, Field(ge=0, strict=True), *_SECONDS]
    Period = Annotated[float, Field(gt=0, strict=True), *_SECONDS]


def seconds(value: object, name: str) -> float:
    """A duration above zero, given as seconds or a `timedelta`."""
    number = _seconds(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number <= 10**8:
        raise OptionError(f"{name} must be seconds above zero or a timedelta, not {value!r}.")
    return float(number)


def suggest(name: str, known: list[str]) -> str:
    """The end of a message about a name that is not known."""
    close = get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, arbitrary_types_allowed=True
    )

    def __init__(self, /, *unnamed: object, **options: Any) -> None:
        if unnamed:
            name, first = type(self).__name__, next(iter(type(self).model_fields))
            example = getattr(self, "LIMITS", (first,))[0]
            raise OptionError(f"{name} takes its options by name, as in {name}({example}=...).")
        try:
            super().__init__(**options)
        except ValidationError as invalid:
            raise OptionError(self._explain(invalid)) from None

    @classmethod
    def _explain(cls, invalid: ValidationError) -> str:
        problem = invalid.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            known = list(cls.model_fields)
            return f"{cls.__name__} has no option {name!r}. {suggest(name, known)}"
        if problem["type"] == "value_error":
            return f"{cls.__name__}: {problem['ctx']['error']}"
        reason = problem["msg"].removeprefix("Input ")
        return f"{cls.__name__}: {name} {reason[0].lower()}{reason[1:]}, not {problem['input']!r}."

    def changed(self, **changes: Any) -> Self:
        """A checked copy with some options changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**given | changes)

    def __repr_args__(self) -> Any:
        return [pair for pair in super().__repr_args__() if pair[0] in self.model_fields_set]
