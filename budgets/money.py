"""Money. Users give any number and get a `Decimal`; sums are kept in whole attodollars.

Nothing here depends on the caller's decimal context, whose precision may be anything.
"""

from decimal import ROUND_CEILING, Context, Decimal, InvalidOperation
from fractions import Fraction
from typing import Final

Amount = int | float | str | Decimal | Fraction

NANO: Final = 10**9
"""Attodollars in a nano-dollar."""
DOLLAR: Final = 10**18
"""Attodollars in a dollar."""

_LARGEST: Final = Decimal(10**30)
_EXACT: Final = Context(prec=80, rounding=ROUND_CEILING)


class _Plain(Decimal):
    """A `Decimal` below a millionth, which would otherwise print with an exponent."""

    __slots__ = ()

    def __str__(self) -> str:
        return super().__format__("f")

    def __format__(self, spec: str, /) -> str:  # type: ignore[override]
        return super().__format__(spec or "f")


def usd(number: Amount, name: str = "an amount of money") -> Decimal:
    """The number as it was written: 0.1 is one tenth. `name` is what an error calls it."""
    try:
        if isinstance(number, bool):
            raise InvalidOperation
        if isinstance(number, Fraction):
            number = _EXACT.divide(number.numerator, number.denominator)
        amount = Decimal(str(number))
    except InvalidOperation:
        raise ValueError(f"{name} must be a number, such as 2.5, not {number!r}") from None
    if not amount.is_finite() or amount < 0:
        raise ValueError(f"{name} must be a finite number, zero or more, not {number!r}")
    if amount > _LARGEST:
        raise ValueError(f"{name} must be at most 1e30, not {number!r}")
    return amount.copy_abs()


def to_attos(amount: Decimal) -> int:
    """Whole attodollars, rounded up so that no cost becomes zero."""
    return int(amount.scaleb(18, _EXACT).to_integral_value(context=_EXACT))


def from_attos(attos: int) -> Decimal:
    """The exact amount in dollars, with no trailing zeros."""
    amount = _EXACT.divide(attos, DOLLAR)
    return _Plain(amount) if attos and -(10**12) < attos < 10**12 else amount


def show(amount: Decimal) -> str:
    """An amount for people: to the cent, with more digits below a dollar where it has them."""
    size = amount.copy_abs()
    places = 2 if size >= 1 or not size else max(4, 1 - size.adjusted())
    whole, _, fraction = f"{size:,.{places}f}".partition(".")
    return f"{'-' if amount < 0 else ''}${whole}.{fraction.rstrip('0'):0<2}"
