"""A budget as the tracker knows it: from this stack's code, or from what workers published."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from inspect import iscoroutinefunction
from typing import Any, Self

from budgets.budget import Budget
from budgets.labels import parse_scope
from budgets.ledger import Ledger, from_units
from budgets.money import usd


class _Asked(dict[str, str]):
    """Labels that notice when a limit function wants one that is not there."""

    incomplete = False

    def get(self, name: str, default: Any = None) -> Any:
        self.incomplete |= name not in self
        return super().get(name, default)


@dataclass(frozen=True)
class Declared:
    ledger: Ledger
    limit: Decimal | None
    hard: bool
    varies: bool
    """The limit depends on labels, through `overrides` or a function."""
    override: bool
    """Only calls with certain labels use this ledger."""
    budget: Budget | None

    @classmethod
    def read(cls, facts: Mapping[str, Any], budget: Budget | None = None) -> Self:
        unit, period, timezone, only, per = facts["ledger"]
        ledger = Ledger(unit, period, timezone, only, tuple(per))
        limit = None if facts["limit"] is None else Decimal(facts["limit"])
        return cls(ledger, limit, facts["hard"], facts["varies"], facts["override"], budget)

    @property
    def only(self) -> dict[str, str]:
        return parse_scope(self.ledger.only)

    def admits(self, labels: Mapping[str, str]) -> bool:
        """Whether a call with these labels, and perhaps more, could count here."""
        return all(labels.get(name, value) == value for name, value in self.only.items())

    def is_about(self, labels: Mapping[str, str]) -> bool:
        """Whether the labels name this budget's ledgers, rather than merely fall under them."""
        own = {*self.ledger.per, *self.only}
        if not labels or labels.keys() <= own:
            return self.admits(labels)
        return self.varies and bool(own) and own <= labels.keys() and self.admits(labels)

    def terms(self, labels: Mapping[str, str] | None, applied: str) -> tuple[Decimal | None, bool]:
        """The limit and whether it is hard. `applied` is what the ledger's last call had."""
        if not self.varies:
            return self.limit, self.hard
        if labels is not None and (terms := self._worked_out(labels)):
            return terms
        if len(applied) < 2:
            return self.limit, self.hard
        limit = None if applied[1:] == "-" else from_units(self.ledger.unit, applied[1:])
        return limit, applied[0] == "h"

    def _worked_out(self, labels: Mapping[str, str]) -> tuple[Decimal | None, bool] | None:
        if self.budget is None or not self.budget.overrides.keys() <= labels.keys():
            return None
        variant = self.budget.variant(labels) or self.budget
        limit, asked = getattr(variant, self.ledger.period), _Asked(labels)
        if iscoroutinefunction(limit):
            return None
        try:
            limit = limit(asked) if callable(limit) else limit
        except KeyError:
            return None
        return None if asked.incomplete else (None if limit is None else usd(limit), variant.hard)
