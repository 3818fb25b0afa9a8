"""The geometry of charts, in percent of their size. The templates draw them as SVG."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from math import floor, log10
from typing import TYPE_CHECKING, Any, NamedTuple

from resilience.ops.history_commands import wording

if TYPE_CHECKING:
    from resilience.history.figures import Figures


class Point(NamedTuple):
    label: str
    words: str
    left: float
    height: float | None
    """None where there is nothing to measure."""


@dataclass(frozen=True)
class Chart:
    title: str
    kind: str
    """"spend", "errors" or "latency": its style."""
    points: list[Point]
    step: float
    """The width of each point's column."""
    scale: tuple[str, str, str]
    """The top, the middle and the foot."""


def charts(trend: "Mapping[datetime, Figures]", every: str) -> list[Chart]:
    labels = [f"{t:%H}:00" if every == "hour" else f"{t:%b} {t.day}" for t in trend]
    spend = [each.cost for each in trend.values()]
    errors = [each.errors + each.timeouts for each in trend.values()]
    latency = [each.mean_duration_ms for each in trend.values()]
    return [
        _chart(f"Spend per {every}", "spend", labels, spend, _money, 0.01),
        _chart(f"Errors and timeouts per {every}", "errors", labels, errors, wording.number, 2),
        _chart("Mean duration", "latency", labels, latency, wording.duration, 2),
    ]


def _money(value: Decimal | float) -> str:
    return wording.money(Decimal(str(value)))


def _chart(
    title: str,
    kind: str,
    labels: list[str],
    values: list[Any],
    words: Callable[[Any], str],
    least: float,
) -> Chart:
    top = _round_up(max([least, *(float(value or 0) for value in values)]))
    step = 100 / max(len(values), 1)
    points = [
        Point(label, words(value), at * step, None if value is None else float(value) * 100 / top)
        for at, (label, value) in enumerate(zip(labels, values, strict=True))
    ]
    return Chart(title, kind, points, step, (words(top), words(top / 2), "0"))


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    power = 10.0 ** floor(log10(value))
    return round(next(n * power for n in (1, 2, 4, 6, 8, 10) if n * power >= value), 9)
