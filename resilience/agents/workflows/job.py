"""One run of a workflow: takes its steps through their states, and keeps what they cost."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from resilience.agents.errors import SkipStep, StepFailedError
from resilience.agents.results import Result
from resilience.agents.workflows.results import StepResult, StepStatus, StopReason, WorkflowResult
from resilience.agents.workflows.steps import Step
from resilience.agents.workflows.tools import tool_logs
from resilience.agents.workflows.waiting import detached, out_of_time, outcome
from resilience.core.errors import (
    BudgetExceededError,
    DeadlineExceededError,
    RefusedError,
    UnknownPriceError,
)
from resilience.core.failure import causes
from resilience.core.port import Port
from resilience.core.scope import context
from resilience.engine.parts import Part
from resilience.engine.runs import Run
from resilience.stack import Stack

_SAFE_TO_QUOTE = (DeadlineExceededError, RefusedError, StepFailedError, UnknownPriceError)
_WHY_SKIPPED: dict[StopReason | None, str] = {
    "max_cost": "the cost cap was reached",
    "timeout": "the time was up",
    "cancelled": "the workflow was cancelled",
    "failure": "another step failed",
    None: "the workflow ended",
}


class Job:
    def __init__(self, port: Port, stack: Stack, run: Run, result: WorkflowResult) -> None:
        self.port, self.stack, self.run, self.result = port, stack, run, result
        self._running: dict[StepResult, tuple[Part, float]] = {}

    async def hook(self, function: Callable[..., Any], *args: Any) -> Any:
        return await outcome(self.port, function(*args))

    def stop(self, reason: StopReason) -> None:
        self.result.stopped = self.result.stopped or reason

    def must_stop(self, time_left: float) -> bool:
        if time_left <= 0:
            self.stop("timeout")
        return self.result.stopped is not None

    async def take(
        self,
        step: Step,
        value: Any,
        timeout: float | None = None,
        judge: Callable[[StepResult], str | None] | None = None,
    ) -> StepResult:
        """Run a step. Its failure is noted, not raised. `judge` may find a reason to fail it."""
        mine = self.result.steps.setdefault(step.name, StepResult(name=step.name))
        mine.status, limit = "in_progress", step.timeout or timeout
        with context(step=step.name), self.run.part(timeout=limit) as part:
            self._running[mine] = part, monotonic()
            token = tool_logs.set((*tool_logs.get(), mine.tools))
            try:
                work = step.run(self.port, value, part.time_left)
                # An agent's call keeps a deadline by itself, and a task can be cancelled.
                if limit and not (self.port.is_async or step.agent):
                    returned = detached(work, part.time_left)
                else:
                    returned = await work
                if isinstance(returned, WorkflowResult) and returned.status == "error":
                    mine.result = returned
                    raise returned.error or SkipStep(_WHY_SKIPPED[returned.stopped])
            except SkipStep as skip:
                self._end(mine, "skipped", str(skip))
            except Exception as error:
                self.fail(mine, error)
            except BaseException:
                self._end(mine, "skipped", _WHY_SKIPPED[self.result.stopped or "cancelled"])
                raise
            else:
                if self._end(mine, "completed", None):
                    self._keep(step, mine, returned, judge)
            finally:
                tool_logs.reset(token)
        return mine

    def _keep(
        self,
        step: Step,
        mine: StepResult,
        returned: Any,
        judge: Callable[[StepResult], str | None] | None,
    ) -> None:
        mine.result = returned
        mine.content = (
            returned.content if isinstance(returned, Result | WorkflowResult) else returned
        )
        ran = {each.name for each in mine.tools if each.error is None}
        missed = [f"the tool {name} did not succeed" for name in step.requires if name not in ran]
        if reason := ", ".join(missed) or (judge and judge(mine)):
            mine.status, mine.reason, mine.error = "failed", reason, StepFailedError(reason)
            self.result.error = self.result.error or mine.error

    def fail(self, mine: StepResult, error: Exception) -> None:
        # A reason is stored, and other errors' messages may quote prompts, replies or keys.
        ours = f": {error}" if isinstance(error, _SAFE_TO_QUOTE) else ""
        if not self._end(mine, "failed", f"{type(error).__name__}{ours}"):
            return
        mine.error, self.result.error = error, self.result.error or error
        if isinstance(inner := getattr(error, "result", None), WorkflowResult):
            mine.result = inner
        for cause in causes(error):
            if isinstance(cause, BudgetExceededError) and cause.scope.get("run") == self.run.id:
                self.stop("max_cost")
        self.must_stop(self.run.time_left)

    def _end(self, mine: StepResult, status: StepStatus, reason: str | None) -> bool:
        """False if the step had been given up, and its thread has only now come back."""
        running = self._running.pop(mine, None)
        if running is not None:
            mine.status, mine.reason, mine.calls = status, reason, running[0].calls
            mine.duration_ms = (monotonic() - running[1]) * 1000
        return running is not None

    def skip_the_rest(self) -> list[StepResult]:
        """Give up the steps that still run, and skip those that never began. Gives the latter."""
        for mine in list(self._running):
            if self.result.stopped == "cancelled":
                self._end(mine, "skipped", _WHY_SKIPPED["cancelled"])
            else:
                self.fail(mine, out_of_time())
        rest = [each for each in self.result.steps.values() if each.status == "pending"]
        for each in rest:
            each.status, each.reason = "skipped", _WHY_SKIPPED[self.result.stopped]
        return rest

    def raise_if_failed(self, mine: StepResult) -> None:
        if mine.error is not None:
            self.stop("failure")
            raise mine.error
