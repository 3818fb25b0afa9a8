"""What became of a workflow and of each of its steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from budgets.money import from_attos, to_attos
from resilience.agents.results import Content, fields_of
from resilience.core.records import CallRecord, RunRecord

StepStatus = Literal["pending", "in_progress", "completed", "failed", "skipped"]
StopReason = Literal["max_cost", "timeout", "cancelled", "failure"]


class ToolRun(NamedTuple):
    """One run of a `@tool` function. `error` is the class of what it raised."""

    name: str
    error: str | None


@dataclass(eq=False, repr=False, kw_only=True)
class _Outcome(Content):
    name: str
    content: Any = None
    error: BaseException | None = None
    calls: list[CallRecord] = field(default_factory=list)
    """The record of every call that it made, failed ones too."""
    duration_ms: float = 0.0

    @property
    def total_cost(self) -> Decimal | None:
        """None if the cost of any call is unknown."""
        costs = [call.total_cost for call in self.calls]
        known = [to_attos(cost) for cost in costs if cost is not None]
        return from_attos(sum(known)) if len(known) == len(costs) else None

    @property
    def total_tokens(self) -> int:
        return sum(call.total_tokens for call in self.calls)


@dataclass(eq=False, repr=False, kw_only=True)
class StepResult(_Outcome):
    status: StepStatus = "pending"
    reason: str | None = None
    """Why it failed, was skipped or was done only in part, in words that are safe to store."""
    result: Any = None
    """What the step returned, such as an agent's `Result`."""
    tools: list[ToolRun] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.summary}>"

    @property
    def summary(self) -> str:
        return f"{self.name}: {self.status}" + (f" ({self.reason})" if self.reason else "")


@dataclass(eq=False, repr=False, kw_only=True)
class WorkflowResult(_Outcome):
    """`error` is the first that a step raised."""

    record: RunRecord
    steps: dict[str, StepResult]
    status: Literal["success", "partial", "error"] = "error"
    stopped: StopReason | None = None
    route: str | None = None
    """The route that a router took."""

    @property
    def results(self) -> dict[str, Any]:
        """The content of each step that completed."""
        return {name: s.content for name, s in self.steps.items() if s.status == "completed"}

    def __repr__(self) -> str:
        return f"<WorkflowResult {self.name} {self.status} {list(self.steps.values())!r:.400}>"


class PlanState(Mapping[str, Any]):
    """What a plan's steps and its assembly are given.

    Its keys are the steps that have completed, those of the input, and `BUILT_IN`.
    """

    BUILT_IN = ("input", "results", "report")

    assembling = False

    def __init__(self, input: Any, steps: Mapping[str, StepResult]) -> None:
        self.input = input
        self.steps = steps
        self.results: dict[str, Any] = {}
        """The content of each step that has completed."""
        self._given = fields_of(input)

    @property
    def failed(self) -> dict[str, str | None]:
        return {name: s.reason for name, s in self.steps.items() if s.status == "failed"}

    @property
    def skipped(self) -> dict[str, str | None]:
        return {name: s.reason for name, s in self.steps.items() if s.status == "skipped"}

    @property
    def report(self) -> str:
        """A line for each step, with its status and the reason."""
        return "\n".join(step.summary for step in self.steps.values())

    def __getitem__(self, name: str) -> Any:
        if name in self.results:
            return self.results[name]
        if name in self._given or name not in self.BUILT_IN:
            return self._given[name]
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*self.BUILT_IN, *self._given, *self.results)))

    def __len__(self) -> int:
        return sum(1 for _ in self)
