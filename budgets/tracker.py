"""`stack.budgets`: sees and steers the fleet's budgets."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from heapq import nlargest
from importlib.resources import files
from math import inf
from typing import Any, Protocol

from budgets.budget import Budget
from budgets.declared import Declared
from budgets.labels import as_labels, parse_scope, scope_text
from budgets.ledger import LEDGER_LUA, Unit, from_units, hand_set_name, to_units
from budgets.money import Amount
from budgets.options import suggest
from budgets.periods import PERIODS
from budgets.status import BudgetStatus, Forecast, forecast
from budgets.threads import in_thread

_LUA = LEDGER_LUA + files("budgets").joinpath("tracker.lua").read_text()
_INDEXES = "0123456789abcdef"
_PAGE = 200


class Scripts(Protocol):
    """Runs scripts in one namespace of a store."""

    def execute(self, source: str, *args: str | int) -> Any: ...
    def scan(self, source: str, *args: str | int) -> dict[str, str]: ...
    def now(self) -> float: ...
    def declared(self, gate: str) -> list[dict[str, Any]]: ...
    def set_by_hand(self, table: str, name: str, value: str | None) -> bool: ...
    def log_change(self, action: str, target: str, reason: str | None, by: str | None) -> None: ...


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
        return self._read(
            [each for each in self._declared(period) if each.is_about(labels)], labels
        )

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
        return self._read(self._declared(), {}, most=most)

    def top(
        self, most: int = 10, *, period: str | None = None, per: str | None = None
    ) -> list[BudgetStatus]:
        """The biggest spenders of each budget that is kept by labels."""
        scoped = [each for each in self._declared(period) if each.ledger.per]
        chosen = {each.ledger: each for each in sorted(scoped, key=lambda each: each.hard)}
        wanted = [each for each in chosen.values() if per is None or per in each.ledger.per]
        return self._read(wanted, {}, most=most)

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
        unit, name = self._setting(period, unit, per, scope, must_exist=True)
        amount = getattr(Budget(**{period: limit}, unit=unit), period)  # type: ignore[arg-type]
        if not isinstance(amount, Decimal):
            raise ValueError("A limit set by hand is a number. Use unset() to remove one.")
        self._source.namespace.set_by_hand("limits", name, str(to_units(unit, amount)))
        self._source.namespace.log_change("budgets set", f"{name} to {amount}", reason, by)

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
        _, name = self._setting(period, unit, per, scope, must_exist=False)
        was_set = self._source.namespace.set_by_hand("limits", name, None)
        if was_set:
            self._source.namespace.log_change("budgets unset", name, reason, by)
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
        entries = self._read(chosen, labels, action="release" if unconfirmed_only else "reset")
        what = f"{period or 'all periods'}:{scope_text(labels)}"
        action = "budgets reset unconfirmed" if unconfirmed_only else "budgets reset"
        self._source.namespace.log_change(action, what, reason, by)
        return entries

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
        return self._read([each for each in chosen if each.ledger.unit == unit], labels)

    def _setting(
        self,
        period: str,
        unit: Unit | None,
        per: str | Sequence[str],
        scope: Mapping[str, object],
        *,
        must_exist: bool,
    ) -> tuple[Any, str]:
        """The unit and name of a limit set by hand."""
        labels, every = as_labels(scope), tuple(sorted([per] if isinstance(per, str) else per))
        if labels and every:
            raise ValueError("Give either labels, for one scope, or per=, for each: not both.")
        self._declared(period)
        declared = [*self._own, *map(Declared.read, self._source.namespace.declared("budget"))]
        units = {
            each.ledger.unit
            for each in declared
            if each.ledger.period == period
            and unit in (None, each.ledger.unit)
            and (
                each.ledger.per == (every or tuple(sorted(labels)))
                if each.ledger.per or every
                else each.only == labels
            )
        }
        if must_exist and declared and not units:
            known = sorted({_describe(each) for each in declared})
            raise ValueError(
                "A limit set by hand replaces one in the code, and no worker declares such a "
                f"budget. They declare: {'; '.join(known)}."
            )
        if len(units) > 1 and "usd" not in units:
            raise ValueError(f"Say which unit: {' or '.join(sorted(units))}.")
        chosen = unit or ("usd" if "usd" in units or not units else units.pop())
        return chosen, hand_set_name(chosen, period, labels, every)

    def _read(
        self,
        declared: Sequence[Declared],
        labels: Mapping[str, str],
        *,
        action: str = "read",
        most: int | None = None,
    ) -> list[BudgetStatus]:
        now = self._source.namespace.now()
        entries: list[BudgetStatus] = []
        for each in declared:
            steered = each.hard or not any(o.hard and o.ledger == each.ledger for o in declared)
            entries += self._entries(each, labels, now, action, most, steered)
        return entries

    def _entries(
        self,
        declared: Declared,
        labels: Mapping[str, str],
        now: float,
        action: str,
        most: int | None,
        steered: bool,
    ) -> Iterator[BudgetStatus]:
        ledger, only = declared.ledger, declared.only
        family, start, end = ledger.family(now)
        bounds = [None if end == inf else datetime.fromtimestamp(t, UTC) for t in (start, end)]
        named = labels.keys() >= {*ledger.per}
        if named:
            scopes = [scope_text({name: labels[name] for name in ledger.per})]
        else:
            wanted = {name: labels[name] for name in ledger.per if name in labels}.items()
            listed = self._scopes(family, most)
            scopes = [
                scope for scope in listed if not wanted or wanted <= parse_scope(scope).items()
            ]
        for first in range(0, len(scopes), _PAGE):
            page = scopes[first : first + _PAGE]
            hand_set = ledger.hand_set if steered else "-"
            rows = self._source.namespace.execute(_LUA, action, family, hand_set, *page)
            for text, row in zip(page, rows, strict=True):
                *amounts, applied, by_hand = row.split()
                if applied == "?" and declared.override:
                    continue
                scope = only | parse_scope(text)
                limit, hard = declared.terms({**labels, **scope} if named else None, applied)
                spent, held, unconfirmed = (from_units(ledger.unit, n) for n in amounts)
                yield BudgetStatus(
                    period=ledger.period,
                    scope=scope,
                    unit=ledger.unit,
                    enforcement="hard" if hard else "soft",
                    limit=limit if by_hand == "?" else from_units(ledger.unit, by_hand),
                    spent=spent,
                    held=held,
                    unconfirmed=unconfirmed,
                    started_at=bounds[0],
                    resets_at=bounds[1],
                    set_by_hand=by_hand != "?",
                )

    def _scopes(self, family: str, most: int | None) -> list[str]:
        """The scopes of a period, biggest spenders first."""
        scripts = self._source.namespace
        spent: dict[str, str] = {}
        for index in _INDEXES:
            if most is None or most > 1000:
                spent |= scripts.scan(_LUA, "scan", family, index)
            elif most > 0:
                page = scripts.execute(_LUA, "list", family, index, 0, most - 1)
                spent |= zip(page[::2], page[1::2], strict=True)
        count = len(spent) if most is None else most
        return nlargest(count, sorted(spent), key=lambda scope: float(spent[scope]))


def _describe(declared: Declared) -> str:
    ledger = declared.ledger
    per = f" per {', '.join(ledger.per)}" if ledger.per else ""
    only = f" for {ledger.only}" if declared.only else ""
    return f"{ledger.period} {ledger.unit}{per}{only}"
