"""Reads values out of requests and replies, whose shape nobody has checked."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from budgets.usage import Usage

Fields = Mapping[str, Any]

MAX_TOKENS: Final = 100_000_000
"""A reply that reports more is not believed."""
MAX_TOOL_CALLS: Final = 256
"""How many of a reply's tool calls are named."""
NO_FIELDS: Final[Fields] = {}
_PIECE: Final = 16_384
"""Long text is encoded in pieces, which stay in the processor's cache."""
ODD: Final = (AttributeError, TypeError, ValueError, LookupError, ArithmeticError)
"""What reading a value of an unexpected shape can raise."""


class _Attributes:
    __slots__ = ("_of",)

    def __init__(self, of: object) -> None:
        self._of = of

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._of, name, default)


def fields(value: Any) -> Fields:
    """Anything's fields, to be read with `get`.

    A pydantic model's are taken from its dictionaries, where a miss costs a twentieth as much.
    """
    if type(value) is dict:
        return value
    if value is None:
        return NO_FIELDS
    try:
        extra = value.__pydantic_extra__
        return {**value.__dict__, **extra} if extra else value.__dict__
    except (AttributeError, TypeError):
        return value if isinstance(value, Mapping) else _Attributes(value)  # type: ignore[return-value]


def items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else ()


def text(value: Any) -> str | None:
    """A string or a string enum's value, else None."""
    if type(value) is str:
        return value or None
    return str.__str__(value) if isinstance(value, str) else None


def limit(value: Any) -> int | None:
    """A request's cap or number of choices. None for a sentinel, or -1 for "no limit"."""
    if type(value) is int:
        return value if value >= 0 else None
    return int(value) if type(value) is float and 0 <= value <= MAX_TOKENS else None


def count(value: Any) -> int:
    """A count that a reply must hold. Raises `ValueError` if it is missing or absurd."""
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    if type(value) is float and value.is_integer():
        return count(int(value))
    raise ValueError("not a token count")


def part(value: Any) -> int:
    """A count that a reply may leave out."""
    return count(value) if value else 0


def believable(usage: Usage) -> Usage | None:
    """None if the parts exceed their totals, or if all is zero: a proxy's "unknown"."""
    total = usage.input_tokens
    if (
        (not total and not usage.output_tokens and usage.cost is None)
        or usage.cached_tokens + usage.cache_write_tokens > total
        or usage.long_cache_write_tokens > usage.cache_write_tokens
        or usage.input_audio_tokens + usage.input_image_tokens > total
        or usage.output_audio_tokens + usage.output_image_tokens > usage.output_tokens
    ):
        return None
    return usage


def error_object(error: Any) -> Fields:
    """A provider's error as a mapping, in whatever shape it came."""
    found = fields(error)
    return found if isinstance(found, Mapping) else {"message": str(error)}


def with_call(names: tuple[str, ...], name: Any) -> tuple[str, ...]:
    return (*names, name) if name and type(name) is str and len(names) < MAX_TOOL_CALLS else names


def utf8_size(value: str) -> int:
    if value.isascii():
        return len(value)
    if len(value) <= _PIECE:
        return len(value.encode("utf-8", "surrogatepass"))
    return sum(utf8_size(value[at : at + _PIECE]) for at in range(0, len(value), _PIECE))
