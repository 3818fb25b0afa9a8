"""One run of a workflow: takes its steps through their states, and keeps what they cost."""

from collections.abc import Callable
from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import Any

from resilience.agents.errors import SkipStep, StepFailedError
from resilience.agents.results import Result
from resilience.agents.workflows.results import StepResult, StepStatus, StopReason, WorkflowResult
from resilience.agents.workflows.steps import Step
from resilience.agents.workflows.tools import tool_logs
from resilience.agents.workflows.waiting import GRACE, WIND_UP, detached, out_of_time, outcome
from resilience.core.errors import (
    BudgetExceededError,
    DeadlineExceededError,
    RefusedError,
    UnknownPriceError,
)
from resilience.core.failure import causes
from resilience.core.port import Port
from resilience.core.scope import context, current_scope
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

_around: "ContextVar[tuple[Job | None, bool]]" = ContextVar("resilience_job", default=(None, False))
"""The job whose step is running here, and whether that step is punctual."""


class Job:
    def __init__(
        self, port: Port, stack: Stack, run: Run, whole: Part, result: WorkflowResult
    ) -> None:
        self.port, self.stack, self.run, self.whole, self.result = port, stack, run, whole, result
        self._outer, punctual = _around.get()
        self.punctual = punctual
        """Blocking steps that have a deadline get a thread, so that they can be left behind."""
        self.cancels: tuple[Callable[[], Any], ...] = self._outer.cancels if self._outer else ()
        self.ceilings = {run.id: run for run in current_scope().runs if run.max_cost is not None}
        """The runs that have a `max_cost`: this one, and those around it."""
        self._running: dict[StepResult, tuple[Part, float]] = {}

    async def hook(self, function: Callable[..., Any], *args: Any) -> Any:
        return await outcome(self.port, function(*args))

    def stop(self, reason: StopReason) -> None:
        self.result.stopped = self.result.stopped or reason

    async def interruption(self, part: Part | None = None) -> Exception | None:
        """What to raise if there has been a cancel, or the time is up."""
        for cancelled in self.cancels:
            if await self.hook(cancelled):
                self.stop("cancelled")
                return SkipStep(_WHY_SKIPPED["cancelled"])
        if (part or self.whole).time_left > 0:
            return None
        self.stop("timeout")
        return out_of_time()

    async def take(
        self, step: Step, value: Any, timeout: float | None = None, *, last: bool = False
    ) -> StepResult:
        """Run a step. Its failure is noted, not raised. A `last` one runs even if it is late."""
        mine = self.result.steps.setdefault(step.name, StepResult(name=step.name))
        mine.status, limit = "in_progress", step.timeout or timeout
        punctual = self.punctual or limit is not None
        with context(step=step.name), self.run.part(timeout=limit) as part:
            self._running[mine] = part, monotonic()
            logs, around = (
                tool_logs.set((*tool_logs.get(), mine.tools)),
                _around.set((self, punctual)),
            )
            try:
                seconds = max(part.time_left + GRACE, WIND_UP if last else 0)
                work = step.run(self.port, value, seconds)
                # A task can be cancelled, and a workflow gives up its own steps and keeps the rest.
                if punctual and seconds < inf and not (self.port.is_async or step.workflow):
                    returned = detached(work, seconds, part)
                else:
                    returned = await work
                if isinstance(returned, WorkflowResult) and returned.status == "error":
                    mine.result = returned
                    raise returned.error or SkipStep(_WHY_SKIPPED[returned.stopped])
            except BaseException as error:
                self._did_not_finish(mine, error)
                if not isinstance(error, Exception):
                    raise
            else:
                if self._end(mine, "completed", None):
                    self._keep(step, mine, returned)
            finally:
                tool_logs.reset(logs)
                _around.reset(around)
        return mine

    def _keep(self, step: Step, mine: StepResult, returned: Any) -> None:
        mine.result = returned
        mine.content = (
            returned.content if isinstance(returned, Result | WorkflowResult) else returned
        )
        if isinstance(returned, WorkflowResult) and returned.status == "partial":
            lacking = (each.summary for each in returned.steps.values() if each.reason)
            mine.reason = f"in part; {', '.join(lacking):.500}"
        ran = {each.name for each in mine.tools if each.error is None}
        missed = [f"the tool {name} did not succeed" for name in step.requires if name not in ran]
        self.overrule(mine, ", ".join(missed))

    def overrule(self, mine: StepResult, reason: str | None) -> None:
        """Given a reason, a step that completed has failed after all."""
        if reason and mine.status == "completed":
            mine.status, mine.reason, mine.error = "failed", reason, StepFailedError(reason)
            self.result.error = self.result.error or mine.error

    def _did_not_finish(self, mine: StepResult, error: BaseException) -> None:
        if isinstance(inner := getattr(error, "result", None), WorkflowResult):
            mine.result = inner
        cut_off = self.whole.stopped and isinstance(error, DeadlineExceededError)
        if isinstance(error, SkipStep):
            self._end(mine, "skipped", str(error))
        elif cut_off or not isinstance(error, Exception):
            self._end(mine, "skipped", _WHY_SKIPPED[self.result.stopped or "cancelled"])
        else:
            self._fail(mine, error)

    def _fail(self, mine: StepResult, error: Exception) -> None:
        # A reason is stored, and other errors' messages may quote prompts, replies or keys.
        ours = f": {error}" if isinstance(error, _SAFE_TO_QUOTE) else ""
        if not self._end(mine, "failed", f"{type(error).__name__}{ours}"):
            return
        mine.error, self.result.error = error, self.result.error or error
        for cause in causes(error):
            if isinstance(cause, BudgetExceededError):
                self._reach_cap(cause.scope.get("run"))
        if self.whole.time_left <= 0:
            self.stop("timeout")

    def _reach_cap(self, run_id: str | None) -> None:
        if run_id in self.ceilings:
            self.stop("max_cost")
            if self._outer is not None:
                self._outer._reach_cap(run_id)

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
            self._did_not_finish(mine, out_of_time())
        rest = [each for each in self.result.steps.values() if each.status == "pending"]
        for each in rest:
            each.status, each.reason = "skipped", _WHY_SKIPPED[self.result.stopped]
        return rest

    async def must_take(self, step: Step, value: Any, *, last: bool = False) -> Any:
        """The content of a step whose failure ends the workflow."""
        taken = await self.take(step, value, last=last)
        self.raise_if_failed(taken)
        return taken.content

    def raise_if_failed(self, mine: StepResult) -> None:
        if mine.error is not None and not self.whole.stopped:
            self.stop("failure")
            self.whole.stop()
            raise mine.error
