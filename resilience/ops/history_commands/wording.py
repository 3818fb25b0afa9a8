"""Figures in words, the same at a prompt and on a page."""

from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from budgets.money import show
from resilience.core.records import AttemptRecord, CallRecord

if TYPE_CHECKING:
    from resilience.history.stored import StoredCall
    from resilience.history.trace import Node

NONE = "-"


def money(amount: Decimal | None) -> str:
    return NONE if amount is None else show(amount)


def number(value: float | None) -> str:
    return NONE if value is None else f"{value:,.0f}"


def percent(share: float | None) -> str:
    return NONE if share is None else f"{share:.1%}"


def change(share: float | None) -> str:
    return NONE if share is None else f"{share:+,.1%}" if share else "0%"


def duration(ms: float | None) -> str:
    if ms is None:
        return NONE
    if ms < 999.5:
        return f"{ms:.0f} ms"
    return f"{ms / 1000:.3g} s" if ms < 120_000 else f"{ms / 60_000:,.1f} min"


def when(moment: datetime | float) -> str:
    at = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def period(start: datetime, end: datetime) -> str:
    return f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"


def cost(record: CallRecord | AttemptRecord) -> str:
    amount = record.total_cost if isinstance(record, CallRecord) else record.cost
    return "unknown" if amount is None else "~" * record.cost_estimated + show(amount)


def rolled_up_cost(node: "Node") -> str:
    return {"exact": "", "estimated": "~", "incomplete": "≥ "}[node.certainty] + show(node.cost)


def remarks(call: CallRecord) -> list[str]:
    """What was out of the ordinary."""
    sent = len(call.attempts) - len(call.short_circuited_attempts)
    found = {
        (call.error_kind or "").replace("_", " "): call.error_kind not in (None, call.status),
        f"{sent} attempts": sent > 1,
        "fallback": call.used_fallback,
        "cached": call.cache_hit,
        "stream": call.streaming,
        "truncated": call.truncated,
        "filtered": call.finish_reason == "content_filter",
        "replay": "replay_of" in call.labels,
    }
    return [remark for remark, applies in found.items() if applies]


def facts(call: "StoredCall") -> dict[str, str]:
    speed = call.tokens_per_second
    found = {
        "Started": f"{when(call.started)} UTC",
        "Error": call.error,
        "Model": call.model,
        "Answered by": call.used_fallback and f"{call.chosen_model} ({call.fallback_reason})",
        "Cost": f"{cost(call)} ({money(call.input_cost)} in, {money(call.output_cost)} out)",
        "Tokens": f"{call.input_tokens:,} in ({call.cached_tokens:,} cached), "
        f"{call.output_tokens:,} out",
        "Duration": call.status != "running" and duration(call.duration_ms),
        "First token": call.streaming and duration(call.time_to_first_token_ms),
        "Speed": speed and f"{speed:,.0f} tokens/s",
        "Finish": call.finish_reason,
        "Tool calls": ", ".join(call.tool_calls),
        "Cache": call.cache_hit and "hit",
        "Parameters": ", ".join(f"{k}={v}" for k, v in sorted((call.parameters or {}).items())),
        "Labels": ", ".join(f"{name}={value}" for name, value in call.labels.items()),
        "Details": call.details,
    }
    return {name: str(text) for name, text in found.items() if text}


class Figure(NamedTuple):
    title: str
    words: Callable[[Any], str]
    less_is_better: bool = False


FIGURES = {
    "cost": Figure("Spend", money, True),
    "calls": Figure("Calls", number),
    "error_rate": Figure("Error rate", percent, True),
    "mean_duration_ms": Figure("Mean duration", duration, True),
    "cost_per_call": Figure("Cost per call", money, True),
    "total_tokens": Figure("Tokens", number),
    "tokens_per_call": Figure("Tokens per call", number, True),
    "mean_first_token_ms": Figure("Mean first token", duration, True),
    "errors": Figure("Errors", number, True),
    "timeouts": Figure("Timeouts", number, True),
    "retry_rate": Figure("Retried", percent, True),
    "fallback_rate": Figure("Fell back", percent, True),
    "streaming_rate": Figure("Streamed", percent),
    "cache_hit_rate": Figure("From the cache", percent),
    "estimated": Figure("Estimated costs", number, True),
    "unpriced": Figure("Unknown costs", number, True),
}
