"""Reads the script's refusals, and explains them."""

from collections.abc import Mapping
from datetime import UTC, datetime
from math import ceil, inf
from typing import NamedTuple

from budgets.labels import show_scope
from budgets.ledger import from_units, show_amount
from resilience.core.errors import (
    BudgetExceededError,
    CircuitOpenError,
    RateLimitExceededError,
    RefusedError,
)
from resilience.gates.plan import Plan

_PAUSES = {
    "manual": "its breaker was opened by hand",
    "open": "its breaker is open",
    "probing": "its breaker is half-open, and another call is probing it",
    "retry_after": "the provider asked this credential to wait",
    "billing": "the provider reported a billing failure for this credential",
    "auth": "the provider rejected this credential",
    "daily_quota": "this credential's daily quota is used up",
}


class Refusal(NamedTuple):
    line: int
    reason: str
    wait: float
    """Seconds after which the call will fit; infinite if waiting is no use or no one can tell."""
    sooner: bool
    """Calls in flight may make room before then."""
    figures: list[int]


def parse_refusal(verdict: str) -> Refusal:
    _, line, reason, wait, sooner, *figures = verdict.split()
    seconds = inf if wait == "-1" else int(wait) / 1000
    return Refusal(int(line), reason, seconds, sooner == "1", [int(each) for each in figures])


def show_duration(seconds: float) -> str:
    """Such as "0.3s", "8m 20s" or "5h 31m"."""
    if seconds < 60:
        return f"{ceil(round(seconds * 10, 3)) / 10:g}s"
    minutes, rest = divmod(ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"


def explain(
    refusal: Refusal, plan: Plan, labels: Mapping[str, str], namespace: str, now: float
) -> RefusedError:
    line = plan.lines[refusal.line]
    everything = {**labels, **plan.known}
    scope = {name: everything[name] for name in line.per} | (line.gate.only if line.gate else {})
    model, reason = plan.known["model"], refusal.reason
    whose = f" for {show_scope(scope)}" if scope else ""
    error: type[RefusedError]
    if line.kind == "b":
        _, unit, period, name = line.family.split(":")[:4]
        limit, spent, held, unconfirmed, hold = (from_units(unit, n) for n in refusal.figures)
        budget = "the run's budget" if period == "run" else f"the {period} budget{whose}"
        scope = {"run": name} if period == "run" else scope
        error, wait = BudgetExceededError, 1.0 if reason == "held" else line.until - now
        why = (
            f"{budget} of {show_amount(unit, limit)} has {show_amount(unit, spent)} spent, "
            f"{show_amount(unit, held)} held and {show_amount(unit, unconfirmed)} unconfirmed, "
            f"and the call could take {show_amount(unit, hold)}"
        )
        wait = inf if hold > limit > 0 else wait
        if line.until != inf:
            why += f". It resets at {datetime.fromtimestamp(line.until, UTC):%Y-%m-%d %H:%M} UTC"
        facts = {"limit": limit, "spent": spent, "period": period, "unit": unit}
    elif line.kind == "r":
        most, used, wanted = refusal.figures
        error, wait = RateLimitExceededError, refusal.wait
        wait = 1.0 if reason == "concurrent" and most else wait
        why = f"the limit {reason}={most:,}{whose} has {used:,} in use, and it needs {wanted:,}"
        facts = {"limit": most}
    else:
        error = RateLimitExceededError if reason == "retry_after" else CircuitOpenError
        wait, why = refusal.figures[0] / 1000 or inf, _PAUSES[reason]
        facts = {"limit": line.gate.errors if line.gate else None}
    advice = "Waiting will not help." if wait == inf else f"Try again in {show_duration(wait)}."
    return error(
        f"A call to {model} was refused in namespace {namespace!r}: {why}. {advice}",
        scope=scope,
        reason=reason,
        retry_after=None if wait == inf else wait,
        **facts,
    )
