"""Which of the code's limits a limit set by hand replaces."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Self

from budgets.budget import Budget
from budgets.declared import Declared
from budgets.labels import as_labels, label_name, show_scope
from budgets.ledger import hand_set_name
from budgets.money import Amount


class Whose(NamedTuple):
    """One scope's labels, or the names of labels to each of whose values a setting applies."""

    labels: dict[str, str]
    per: tuple[str, ...]

    @classmethod
    def read(cls, scope: Mapping[str, object], per: str | Sequence[str] = ()) -> Self:
        names = {label_name(name) for name in ([per] if isinstance(per, str) else per)}
        if scope and names:
            raise ValueError("Give either labels, for one scope, or per, for each: not both.")
        return cls(as_labels(scope), tuple(sorted(names)))

    def replaces(self, budget: Declared) -> bool:
        """Whether a limit set for these is that budget's, given its unit and period."""
        if budget.ledger.per or self.per:
            return budget.ledger.per == (self.per or tuple(sorted(self.labels)))
        return budget.only == self.labels

    def __str__(self) -> str:
        each = self.per and f"each {' and '.join(self.per)}"
        return each or show_scope(self.labels) or "all calls"


class Setting(NamedTuple):
    period: str
    unit: Any
    whose: Whose

    @classmethod
    def find(
        cls,
        declared: Sequence[Declared],
        period: str,
        unit: str | None,
        whose: Whose,
        *,
        must_exist: bool = True,
    ) -> Self:
        # A status shows a budget's `only` labels too, but it is set by its `per` labels alone.
        if not any(whose.replaces(each) for each in declared if each.ledger.period == period):
            for each in declared:
                own = {name: whose.labels.get(name, "") for name in each.ledger.per}
                if own and each.ledger.period == period and own | each.only == whose.labels:
                    whose = Whose(own, ())
        units = {
            each.ledger.unit
            for each in declared
            if each.ledger.period == period
            and unit in (None, each.ledger.unit)
            and whose.replaces(each)
        }
        if must_exist and declared and not units:
            raise ValueError(
                "A limit set by hand replaces one in the code, and no worker declares a "
                f"{period} budget for {whose}. They declare: {describe(declared)}."
            )
        if len(units) > 1 and "usd" not in units:
            raise ValueError(f"Say which unit: {' or '.join(sorted(units))}.")
        return cls(period, unit or ("usd" if "usd" in units or not units else units.pop()), whose)

    @property
    def name(self) -> str:
        """In the store."""
        return hand_set_name(self.unit, self.period, *self.whose)

    def checked(self, limit: Amount) -> Decimal:
        options: dict[str, Any] = {self.period: limit, "unit": self.unit}
        amount = getattr(Budget(**options), self.period)
        if not isinstance(amount, Decimal):
            raise ValueError("A limit set by hand is a number. Use unset() to remove one.")
        return amount

    def words(self, amount: Decimal | None = None) -> str:
        """Such as "daily limit for tenant='acme' to $5"."""
        subject, usd = f"{self.period} limit for {self.whose}", self.unit == "usd"
        if amount is None:
            return subject if usd else f"{subject} in {self.unit}"
        return f"{subject} to ${amount:,f}" if usd else f"{subject} to {amount:,f} {self.unit}"


def describe(declared: Sequence[Declared]) -> str:
    """Such as "daily usd; hourly tokens per tenant"."""
    kinds = {
        f"{each.ledger.period} {each.ledger.unit}"
        + (f" per {', '.join(each.ledger.per)}" if each.ledger.per else "")
        + (f" for {show_scope(each.only)}" if each.only else "")
        for each in declared
    }
    return "; ".join(sorted(kinds))
