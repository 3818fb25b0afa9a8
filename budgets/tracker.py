"""`stack.budgets`: sees and steers the fleet's budgets."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Protocol

from budgets.budget import Budget
from budgets.declared import Declared
from budgets.labels import as_labels, show_scope
from budgets.ledger import Unit, to_units
from budgets.money import Amount
from budgets.options import suggest
from budgets.periods import PERIODS
from budgets.reading import Reading, Scripts
from budgets.setting import Setting, Whose
from budgets.status import BudgetStatus, Forecast, forecast
from budgets.threads import in_thread


class Source(Protocol):
    @property
    def namespace(self) -> Scripts: ...

    def sync(self) -> None:
        """Deliver waiting settlements."""


class BudgetTracker:
    """Covers the budgets given or, with none, all that the namespace's workers have declared.

    `**scope` is labels, such as `tenant="acme"`. Each method has an async form, such as `astatus`.
    """

    def __init__(self, source: Source, budgets: Sequence[Budget] = ()) -> None:
        self._source = source
        self._own = [Declared.read(each, gate) for gate in budgets for each in gate.declarations()]

    def status(self, period: str | None = None, **scope: object) -> list[BudgetStatus]:
        """The entries that have these labels; all of them, with none."""
        labels = as_labels(scope)
        chosen = [each for each in self._declared(period) if each.is_about(labels)]
        return Reading(self._source.namespace, labels).of(chosen)

    def remaining(self, period: str, **scope: object) -> Decimal | None:
        """What is left for a call with these labels. None is unlimited."""
        amounts = [entry.remaining for entry in self._one_period(period, scope)]
        return min((amount for amount in amounts if amount is not None), default=None)

    def exceeded(self, period: str, **scope: object) -> bool:
        return any(entry.exceeded for entry in self._one_period(period, scope))

    def forecast(self, period: str | None = None, **scope: object) -> list[Forecast]:
        entries = self.status(period, **scope)
        now = datetime.fromtimestamp(self._source.namespace.now(), UTC)
        return [forecast(entry, now) for entry in entries]

    def overview(self, most: int = 10) -> list[BudgetStatus]:
        """Every budget with its `most` biggest spenders: quick, however many scopes there are."""
        declared = self._declared()
        return Reading(self._source.namespace, {}, most=most).of(declared)

    def top(
        self, most: int = 10, *, period: str | None = None, per: str | None = None
    ) -> list[BudgetStatus]:
        """The biggest spenders of each budget that is kept by labels."""
        scoped = [each for each in self._declared(period) if each.ledger.per]
        chosen = {each.ledger: each for each in sorted(scoped, key=lambda each: each.hard)}
        wanted = [each for each in chosen.values() if per is None or per in each.ledger.per]
        entries = Reading(self._source.namespace, {}, most=most).of(wanted)
        return [each for each in entries if not each.is_idle]

    def set(
        self,
        period: str,
        limit: Amount,
        *,
        unit: Unit | None = None,
        per: str | Sequence[str] = (),
        reason: str | None = None,
        by: str | None = None,
        **scope: object,
    ) -> None:
        """Set a limit that wins over the code's, for one scope or, with `per`, for each."""
        setting = self._setting(period, unit, Whose.read(scope, per), must_exist=True)
        amount, namespace = setting.checked(limit), self._source.namespace
        namespace.set_by_hand("limits", setting.name, str(to_units(setting.unit, amount)))
        namespace.log_change("budgets set", setting.words(amount), reason, by)

    def unset(
        self,
        period: str,
        *,
        unit: Unit | None = None,
        per: str | Sequence[str] = (),
        reason: str | None = None,
        by: str | None = None,
        **scope: object,
    ) -> bool:
        """Go back to the code's limit. False if none was set by hand."""
        setting = self._setting(period, unit, Whose.read(scope, per), must_exist=False)
        was_set = self._source.namespace.set_by_hand("limits", setting.name, None)
        if was_set:
            self._source.namespace.log_change("budgets unset", setting.words(), reason, by)
        return was_set

    def reset(
        self,
        period: str | None = None,
        *,
        unconfirmed_only: bool = False,
        reason: str | None = None,
        by: str | None = None,
        **scope: object,
    ) -> list[BudgetStatus]:
        """Zero the entries that `status(**scope)` lists. Holds for calls in flight stay."""
        labels = as_labels(scope)
        chosen = [each for each in self._declared(period) if each.is_about(labels)]
        if labels and not chosen:
            raise ValueError(f"No budget is kept by the labels {labels}, so none was reset.")
        namespace = self._source.namespace
        reading = Reading(namespace, labels, action="release" if unconfirmed_only else "reset")
        entries = reading.of(chosen)
        what = f"{period or 'all'} budgets for {show_scope(labels) or 'everyone'}"
        action = "budgets reset unconfirmed" if unconfirmed_only else "budgets reset"
        namespace.log_change(action, what, reason, by)
        return entries

    def known(self) -> list[Declared]:
        """This stack's budgets, and all that workers have published."""
        return [*self._own, *map(Declared.read, self._source.namespace.declared("budget"))]

    astatus = in_thread(status)
    aremaining = in_thread(remaining)
    aexceeded = in_thread(exceeded)
    aforecast = in_thread(forecast)
    aoverview = in_thread(overview)
    atop = in_thread(top)
    aset = in_thread(set)
    aunset = in_thread(unset)
    areset = in_thread(reset)

    def _declared(self, period: str | None = None) -> list[Declared]:
        if period is not None and period not in PERIODS:
            raise ValueError(f"{period!r} is not a period. {suggest(str(period), list(PERIODS))}")
        self._source.sync()
        declared = self._own or map(Declared.read, self._source.namespace.declared("budget"))
        return [each for each in declared if period in (None, each.ledger.period)]

    def _one_period(self, period: str, scope: Mapping[str, object]) -> list[BudgetStatus]:
        labels = as_labels(scope)
        applying = [
            each
            for each in self._declared(period)
            if {*each.ledger.per, *each.only} <= labels.keys() and each.admits(labels)
        ]
        chosen = [each for each in applying if each.is_about(labels)] or applying
        if not chosen:
            raise ValueError(f"No {period} budget applies to the labels {labels}.")
        unit = min((each.ledger.unit for each in chosen), key=lambda unit: unit != "usd")
        in_unit = [each for each in chosen if each.ledger.unit == unit]
        return Reading(self._source.namespace, labels).of(in_unit)

    def _setting(
        self, period: str, unit: Unit | None, whose: Whose, *, must_exist: bool
    ) -> Setting:
        self._declared(period)  # It checks the period, and publishes this stack's budgets.
        return Setting.find(self.known(), period, unit, whose, must_exist=must_exist)
