"""What reports give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from decimal import Decimal
from math import ceil
from typing import Any, Self

from budgets.money import NANO, from_attos, to_attos
from resilience.core.records import _plain


class Report:
    def to_dict(self) -> dict[str, Any]:
        """As JSON-ready values. Money is a decimal string, so that it stays exact."""
        return {each.name: _ready(getattr(self, each.name)) for each in fields(self)}  # type: ignore[arg-type]


@dataclass(frozen=True)
class Figures(Report):
    """Sums and averages over some calls. Rates run from 0 to 1, and are None with no calls."""

    calls: int
    successes: int
    errors: int
    timeouts: int
    running: int
    error_rate: float | None
    """Errors and timeouts, of the calls that have ended."""
    cost: Decimal
    cost_per_call: Decimal | None
    estimated: int
    """Calls whose cost is in part an estimate."""
    unpriced: int
    """Calls whose cost is unknown, and so is missing from `cost`."""
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    total_tokens: int
    tokens_per_call: float | None
    mean_duration_ms: float | None
    mean_first_token_ms: float | None
    streaming_rate: float | None
    cache_hit_rate: float | None
    fallback_rate: float | None
    retry_rate: float | None
    """Calls that sent more than one request."""

    @classmethod
    def of(cls, sums: Mapping[str, Any]) -> Self:
        calls, failed = sums["calls"], sums["errors"] + sums["timeouts"]
        ended = calls - sums["running"]
        attos, tokens = sums["nanos"] * NANO + sums["attos"], sums["input_tokens"]
        tokens += sums["output_tokens"]
        return cls(
            **{name: sums[name] for name in _AS_SUMMED},
            successes=ended - failed,
            error_rate=_share(failed, ended),
            cost=from_attos(attos),
            cost_per_call=from_attos(-(-attos // (ended * NANO)) * NANO) if ended else None,
            total_tokens=tokens,
            tokens_per_call=_share(tokens, ended),
            mean_duration_ms=_share(sums["duration_ms"], ended),
            mean_first_token_ms=_share(sums["first_token_ms"], sums["first_tokens"]),
            streaming_rate=_share(sums["streamed"], calls),
            cache_hit_rate=_share(sums["cache_hits"], calls),
            fallback_rate=_share(sums["fallbacks"], calls),
            retry_rate=_share(sums["retried"], calls),
        )


_AS_SUMMED = (
    *("calls", "errors", "timeouts", "running", "estimated", "unpriced"),
    *("input_tokens", "output_tokens", "cached_tokens"),
)


@dataclass(frozen=True)
class Spread(Report):
    """How a time is spread over the latest calls, in milliseconds."""

    calls: int
    p50: float | None
    p95: float | None
    p99: float | None
    longest: float | None

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        ranked = sorted(times)
        ranks = (ceil(percent * len(ranked) / 100) - 1 for percent in (50, 95, 99, 100))
        return cls(len(ranked), *(ranked[rank] if ranked else None for rank in ranks))


@dataclass(frozen=True)
class Comparison(Report):
    before: Figures
    after: Figures
    change: Mapping[str, float | None]
    """Of each figure, as a share of its value before: 0.25 is a quarter more. None from zero."""

    @classmethod
    def of(cls, before: Figures, after: Figures) -> "Comparison":
        change = {
            name: _change(value, getattr(after, name)) for name, value in vars(before).items()
        }
        return Comparison(before, after, change)


@dataclass(frozen=True)
class Summary(Report):
    """A period, beside the one of the same length before it."""

    start: datetime
    end: datetime
    figures: Figures
    previous_start: datetime
    previous_end: datetime
    """Of a period that is not over, the one before is cut at the same point."""
    previous: Figures
    change: Mapping[str, float | None]


@dataclass(frozen=True)
class AgentReport(Report):
    agent: str
    figures: Figures
    duration: Spread
    versions: Mapping[str, Figures]
    models: Mapping[str, Figures]


@dataclass(frozen=True)
class DailyReport(Report):
    summary: Summary
    agents: Mapping[str, Figures]
    models: Mapping[str, Figures]
    tenants: Mapping[str, Figures]
    """The ten that spent most."""


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _change(before: Any, after: Any) -> float | None:
    if before is None or after is None:
        return None
    if isinstance(before, Decimal):
        before, after = to_attos(before), to_attos(after)
    return _share(after - before, before) if after != before else 0.0


def _ready(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return _plain(value)
