"""Breakers, budgets and rate limits as tables, for their own commands and for `status`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from budgets import BudgetStatus
from budgets.money import show
from budgets.periods import PERIODS
from resilience.gates.breakers import BreakerStatus
from resilience.gates.limits import LimitStatus
from resilience.gates.refusals import show_duration
from resilience.ops.output import Styled, Table, json_ready

_STATE_COLOURS = {"closed": "green", "half-open": "yellow", "open": "red"}


def scope_words(scope: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in scope.items()) or "all calls"


def amount(unit: str, value: Decimal | None) -> str | None:
    """Tokens and calls are bare numbers: `budget_name` gives their unit."""
    if value is None:
        return None
    return show(value) if unit == "usd" else f"{value:,.0f}"


def budget_name(period: str, unit: str, enforcement: str = "hard") -> str:
    return " ".join(word for word in (period, unit, enforcement) if word not in ("usd", "hard"))


def time_until(moment: datetime | None) -> str | None:
    """Such as "3h 05m", which needs no time zone."""
    if moment is None:
        return None
    return show_duration(max(round((moment - datetime.now(UTC)).total_seconds()), 0))


def breaker_table(entries: Sequence[BreakerStatus]) -> Table:
    rows = [
        (
            f"{each.model} {scope_words(each.scope)}" if each.scope else each.model,
            each.endpoint or "all",
            Styled(each.state, _STATE_COLOURS[each.state]),
            f"{each.failures}/{each.calls}" if each.state == "closed" else None,
            time_until(each.until) if each.state == "open" else None,
            _why(each),
        )
        for each in entries
    ]
    return Table(("Model", "Endpoint", "State", ">Failed", ">Ends in", "Why"), rows)


def in_order(entries: Sequence[BudgetStatus]) -> list[BudgetStatus]:
    """Budgets for all calls first, then money before other units, then short periods."""
    return sorted(entries, key=lambda e: (bool(e.scope), e.unit != "usd", PERIODS.index(e.period)))


def budget_table(entries: Sequence[BudgetStatus]) -> Table:
    entries = in_order(entries)
    columns: dict[str, list[Any]] = {
        "Budget": [budget_name(e.period, e.unit, e.enforcement) for e in entries],
        "For": [scope_words(each.scope) for each in entries],
        ">Limit": [_limit(_budget_limit(each), each.set_by_hand) for each in entries],
        ">Spent": [amount(each.unit, each.spent) for each in entries],
        ">Held": [amount(each.unit, each.held) for each in entries],
        ">Unconfirmed": [amount(each.unit, each.unconfirmed) for each in entries],
        ">Left": [_share(amount(e.unit, e.remaining), e.used, e.limit) for e in entries],
        ">Resets": [time_until(each.resets_at) for each in entries],
    }
    if not any(each.unconfirmed for each in entries):
        del columns[">Unconfirmed"]
    return Table(list(columns), zip(*columns.values(), strict=True), _legend(entries))


def budget_json(entries: Sequence[BudgetStatus]) -> list[dict[str, Any]]:
    return [json_ready(e) | {"remaining": e.remaining, "exceeded": e.exceeded} for e in entries]


def limit_table(entries: Sequence[LimitStatus]) -> Table:
    rows = [
        (
            each.name,
            scope_words(each.scope),
            each.endpoint,
            _limit("?" if each.limit is None else f"{each.limit:,}", each.set_by_hand),
            _share(f"{each.used:,}", each.used, each.limit),
            "varies" if each.varies else "",
        )
        for each in entries
    ]
    return Table(("Rate", "For", "Endpoint", ">Limit", ">In use", ""), rows, _legend(entries))


def _budget_limit(entry: BudgetStatus) -> str:
    return amount(entry.unit, entry.limit) or ("none" if entry.limit_known else "?")


def _why(entry: BreakerStatus) -> str | None:
    if entry.cause == "manual":
        return f"by hand: {entry.reason}" if entry.reason else "by hand"
    return entry.cause and entry.cause.replace("_", " ")


def _limit(text: str, set_by_hand: bool) -> object:
    return Styled(f"*{text}", "cyan") if set_by_hand else text


def _share(text: str | None, used: Decimal | int, limit: Decimal | int | None) -> object:
    """Yellow from 80% of the limit, and red at it."""
    if text is None or limit is None or used * 5 < limit * 4:
        return text
    return Styled(text, "red" if used >= limit else "yellow")


def _legend(entries: Sequence[BudgetStatus | LimitStatus]) -> str:
    return "* set by hand" if any(each.set_by_hand for each in entries) else ""
