"""How the demo looks."""

from collections.abc import Sequence
from typing import Any

from prometheus_client import REGISTRY
from rich.console import Console
from rich.padding import Padding

from budgets.money import show
from resilience import AttemptRecord, CallRecord
from resilience.ops.output import Styled, Table

_WIDEST = 100
_METRICS = (
    *("calls_total", "attempts_total", "retries_total", "fallbacks_total", "refusals_total"),
    *("cost_usd_total", "breaker_state"),
)
_KINDS = ("status", "outcome", "reason")


class Screen:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        self._console.width = min(self._console.width, _WIDEST)
        self._calls = 0

    def title(self, words: str, code: str) -> None:
        self._console.print(words, style="bold")
        self.block(code, "cyan")

    def heading(self, words: str) -> None:
        self._console.print(f"\n{words}", style="bold")

    def block(self, content: Any, style: str = "") -> None:
        self._console.print()
        self._console.print(Padding.indent(content, 3), style=style)

    def line(self, words: str) -> None:
        self.block(words)

    def quote(self, words: str) -> None:
        self.block(words, "yellow")

    def result(self, words: str) -> None:
        self.block(words, "bold green")

    def attempts(self, records: Sequence[CallRecord], more: str = "") -> None:
        rows = []
        for record in records:
            self._calls += 1
            for index, attempt in enumerate(record.attempts):
                rows.append(("" if index else self._calls, *_attempt(attempt)))
        headings = (">Call", "Attempt to", "Outcome", ">Waited", ">Took", ">Tokens", ">Cost")
        self.block(Table(headings, rows, more and f"      {more}"))

    def metrics(self, namespace: str) -> None:
        samples = [
            sample
            for family in REGISTRY.collect()
            for sample in family.samples
            if sample.labels.get("namespace") == namespace
        ]
        rows = []
        for name in (f"resilience_{each}" for each in _METRICS):
            found = [s for s in samples if s.name == name and (s.value or "_total" not in name)]
            for index, sample in enumerate(sorted(found, key=lambda s: s.labels["model"])):
                kind = " ".join(f"{n}={sample.labels[n]}" for n in _KINDS if n in sample.labels)
                figure = f"{sample.value:.4g}"
                rows.append(("" if index else name, sample.labels["model"], kind, figure))
        self.block(Table(("Metric", "Model", "", ">Value"), rows))


def _attempt(attempt: AttemptRecord) -> tuple[object, ...]:
    if attempt.short_circuited:
        outcome = Styled(f"not sent: {attempt.short_circuited_by}", "yellow")
    elif attempt.succeeded:
        outcome = Styled("answered", "green")
    else:
        outcome = Styled(f"failed: HTTP {attempt.http_status}", "red")
    return (
        attempt.model,
        outcome,
        f"{attempt.wait_ms:.0f} ms" if attempt.wait_ms >= 1 else None,
        None if attempt.short_circuited else f"{attempt.duration_ms:.0f} ms",
        attempt.usage.total_tokens if attempt.usage else None,
        show(attempt.cost) if attempt.cost else None,
    )
