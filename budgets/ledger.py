"""A ledger is known by what it counts, never by its limit, so editing a limit keeps the spend."""

from collections.abc import Mapping
from decimal import Decimal
from importlib.resources import files
from typing import Literal, NamedTuple

from budgets.labels import escape, scope_text
from budgets.money import NANO, from_attos, show, to_attos
from budgets.periods import bounds

Unit = Literal["usd", "tokens", "calls"]

LEDGER_LUA = files("budgets").joinpath("ledger.lua").read_text()


class Ledger(NamedTuple):
    """All the ledgers of one kind: there is one for each period and each scope."""

    unit: str
    period: str
    timezone: str
    only: str
    """As `scope_text` writes it."""
    per: tuple[str, ...]

    @property
    def id(self) -> str:
        timezone = "-" if self.period == "total" else escape(self.timezone)
        return f"b:{self.unit}:{self.period}:{timezone}:{self.only}:{','.join(self.per)}"

    def family(self, now: float) -> tuple[str, float, float]:
        """The key that the scopes of the current period share, and the period's bounds."""
        start, end = bounds(self.period, self.timezone, now)
        return f"{self.id}:{start:.0f}", start, end

    @property
    def hand_set(self) -> str:
        """How the names of limits set by hand begin. The scope completes them."""
        return f"{self.unit}:{self.period}:{'' if self.per else self.only}"


def hand_set_name(unit: str, period: str, scope: Mapping[str, str], per: tuple[str, ...]) -> str:
    """The name of a limit set by hand for one scope, or for every value of the `per` labels."""
    return f"{unit}:{period}:{','.join(f'{name}=*' for name in per) or scope_text(scope)}"


def to_units(unit: str, amount: Decimal) -> int:
    """An amount as the store counts it: nano-dollars, tokens or calls."""
    return to_attos(amount) // NANO if unit == "usd" else int(amount)


def from_units(unit: str, count: int | str) -> Decimal:
    return from_attos(int(count) * NANO) if unit == "usd" else Decimal(count)


def show_amount(unit: str, amount: Decimal) -> str:
    return show(amount) if unit == "usd" else f"{amount:,.0f} {unit}"
