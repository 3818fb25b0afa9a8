"""What a request used, in one shape for every provider."""

from dataclasses import dataclass, fields
from decimal import Decimal
from numbers import Integral
from typing import Any, Final, Self

from budgets.money import from_attos, to_attos, usd

MAX_COUNT: Final = 10**12
"""No request comes near this many tokens, and sums of such counts stay exact in a store."""


@dataclass(slots=True)
class Usage:
    """Token counts. `input_tokens` and `output_tokens` are totals; the rest are parts of them."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: Decimal | None = None
    """USD, when the provider or the user states it. It wins over our own pricing."""
    service_tier: str | None = None
    """Such as "flex", "priority", "fast" or "batch". One that has no price is standard."""
    region: str | None = None
    """Where the model had to run. Anthropic charges more for "us"."""
    long_cache_write_tokens: int = 0
    """The part of `cache_write_tokens` kept for longer: 1 hour at Anthropic, 12 at OpenAI."""
    input_audio_tokens: int = 0
    cached_audio_tokens: int = 0
    """Counted in both `cached_tokens` and `input_audio_tokens`."""
    input_image_tokens: int = 0
    input_video_tokens: int = 0
    output_audio_tokens: int = 0
    output_image_tokens: int = 0
    output_video_tokens: int = 0
    web_searches: int = 0
    file_searches: int = 0
    extras: tuple[tuple[str | None, "Usage"], ...] = ()
    """Work billed on top of these counts, such as an advisor's or a compaction's, each with the
    model that did it (None for the same model)."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        """The counts summed. A stated cost is kept only when it covers the whole sum."""
        if not isinstance(other, Usage):
            return NotImplemented
        total = Usage(
            service_tier=self.service_tier or other.service_tier,
            region=self.region or other.region,
            extras=self.extras + other.extras,
        )
        for name in _COUNTS:
            setattr(total, name, getattr(self, name) + getattr(other, name))
        stated = [part.cost for part in (self, other) if part.cost is not None]
        if stated and all(part.cost is not None or part == _NOTHING for part in (self, other)):
            total.cost = from_attos(sum(to_attos(usd(cost)) for cost in stated))
        return total

    def __repr__(self) -> str:
        return f"Usage({', '.join(f'{k}={v!r}' for k, v in self._stated().items())})"

    def to_dict(self) -> dict[str, Any]:
        """The two totals and whatever else is set, as values that JSON can hold."""
        values = self._stated()
        if self.cost is not None:
            values["cost"] = str(self.cost)
        if self.extras:
            values["extras"] = [{"model": model, **used.to_dict()} for model, used in self.extras]
        return values

    def checked(self) -> Self:
        """Refuse counts that cannot be right, and turn `cost` into a `Decimal`."""
        for name in _COUNTS:
            count = getattr(self, name)
            if type(count) is not int or not 0 <= count <= MAX_COUNT:
                setattr(self, name, _whole(name, count))
        if self.cost is not None:
            self.cost = usd(self.cost, "Usage cost")
        for name in ("service_tier", "region"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"Usage {name} must be text, not {getattr(self, name)!r}")
        for total, parts in _PARTS:
            if sum(getattr(self, part) for part in parts) > getattr(self, total):
                raise ValueError(
                    f"Usage {total} is a total that includes {' and '.join(parts)}, "
                    f"so it cannot be less: {self!r}"
                )
        for _, extra in self.extras:
            extra.checked()
        return self

    def _stated(self) -> dict[str, Any]:
        return {
            name: value
            for name in _FIELDS
            if (value := getattr(self, name)) != getattr(_NOTHING, name) or name in _FIELDS[:2]
        }


def _whole(name: str, count: object) -> int:
    is_whole = isinstance(count, Integral) or (isinstance(count, float) and count.is_integer())
    if is_whole and not isinstance(count, bool) and 0 <= (whole := int(count)) <= MAX_COUNT:  # type: ignore[call-overload]
        return int(whole)
    raise ValueError(f"Usage {name} must be a whole number from 0 to {MAX_COUNT:,}, not {count!r}")


_NOTHING: Final = Usage()
_FIELDS: Final = tuple(field.name for field in fields(Usage))
_COUNTS: Final = tuple(field.name for field in fields(Usage) if field.type is int)
_PARTS: Final = (
    ("input_tokens", ("cached_tokens", "cache_write_tokens")),
    ("input_tokens", ("input_audio_tokens", "input_image_tokens", "input_video_tokens")),
    ("output_tokens", ("reasoning_tokens",)),
    ("output_tokens", ("output_audio_tokens", "output_image_tokens", "output_video_tokens")),
    ("cache_write_tokens", ("long_cache_write_tokens",)),
    ("cached_tokens", ("cached_audio_tokens",)),
    ("input_audio_tokens", ("cached_audio_tokens",)),
)
