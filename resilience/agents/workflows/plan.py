"""`plan`: steps in order, then an assembly that runs whatever became of them."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from decimal import Decimal
from math import inf
from typing import Any, Unpack

from budgets.options import Duration, seconds
from resilience.agents.errors import InputError
from resilience.agents.results import fields_of
from resilience.agents.workflows.base import Shared, Workflow, checked_hook
from resilience.agents.workflows.job import Job
from resilience.agents.workflows.results import PlanState, StepResult, StepStatus
from resilience.agents.workflows.steps import Step, as_step, as_steps
from resilience.core.errors import StoreUnavailableError
from resilience.engine.runs import Run

log = logging.getLogger("resilience")

_CUT_SHORT = {"length": "cut at its output limit", "content_filter": "stopped by a content filter"}


@dataclass(frozen=True, slots=True)
class PlanEvent:
    """A step has a new status. `number` counts from 1 to `total`, the assembly included."""

    plan: str
    step: str
    status: StepStatus
    reason: str | None
    number: int
    total: int


class plan(Workflow):
    """Each step, and `assemble`, is given a `PlanState`. A failed step does not stop the rest.

    `reserve` is the share of the money and time kept for the assembly. `cancel` is an event, or
    a function, that is asked before each step.
    """

    def __init__(
        self,
        steps: Mapping[str, Any] | Iterable[Any],
        *,
        assemble: Any = None,
        step_timeout: Duration | None = None,
        cancel: Any = None,
        on_event: Callable[[PlanEvent], Any] | None = None,
        reserve: float = 0.2,
        **options: Unpack[Shared],
    ) -> None:
        self._assembly = None if assemble is None else as_step(assemble, "assemble")
        last = [self._assembly] if self._assembly else []
        super().__init__(as_steps(steps, "plan"), last, options)
        self._cancelled = checked_hook("cancel", getattr(cancel, "is_set", cancel))
        if not isinstance(reserve, int | float) or not 0 <= reserve < 1:
            raise InputError(f"reserve is a share from 0 to below 1, not {reserve!r}.")
        self._share = 1 - Decimal(str(reserve)) if self._assembly else Decimal(1)
        self._step_timeout = None if step_timeout is None else seconds(step_timeout, "step_timeout")
        self._on_event = checked_hook("on_event", on_event)
        self._numbers = {step.name: number for number, step in enumerate(self._every_step, 1)}

    def _receivers(self) -> Sequence[Step]:
        return self._every_step

    def check(self, value: Any) -> None:
        fields = fields_of(value)
        self.check_fed(fields, value is not None and not fields, "")

    def check_fed(self, names: Collection[str], spare: bool, context: str) -> None:
        known = {*PlanState.BUILT_IN, *names}
        for step in self._every_step:
            step.check_fed(known, spare, ", which neither the input nor an earlier step gives")
            known.add(step.name)

    async def _perform(self, job: Job, value: Any) -> Any:
        state = PlanState(value, dict(job.result.steps))
        job.punctual = True
        job.cancels += (self._cancelled,) if self._cancelled else ()
        for each in state.steps.values():
            await self._tell(job, each.name, "pending")
        try:
            await self._take_steps(job, state)
        except BaseException:
            job.stop("cancelled")
            raise
        finally:
            for each in job.skip_the_rest():
                await self._tell(job, each.name, "skipped", each.reason)
        if self._assembly is None:
            return state.results
        state.assembling, job.cancels = True, ()
        taken = await self._take(job, self._assembly, state)
        job.raise_if_failed(taken)
        return taken.content

    async def _take_steps(self, job: Job, state: PlanState) -> None:
        time = job.run.time_left * float(self._share)
        with ExitStack() as parts:
            for run in job.ceilings.values() if self._share < 1 else ():
                parts.enter_context(run.part(max_cost=await self._steps_ceiling(job, run)))
            share = parts.enter_context(job.run.part(timeout=time if 0 < time < inf else None))
            for step in self.steps:
                if await job.interruption(share) or job.result.stopped:
                    return
                taken = await self._take(job, step, state)
                if taken.status == "completed":
                    state.results[step.name] = taken.content
            if taken.reason:
                await job.interruption(share)

    async def _steps_ceiling(self, job: Job, run: Run) -> Decimal:
        """Where the steps must stop, for the assembly to have its share of what a run has left."""
        assert run.max_cost is not None
        spent = Decimal()
        if run is not job.run:
            with suppress(StoreUnavailableError):  # The steps' calls will say so.
                spent = min(await job.port.offload(lambda: run.spent), run.max_cost)
        return spent + (run.max_cost - spent) * self._share

    async def _take(self, job: Job, step: Step, state: PlanState) -> StepResult:
        await self._tell(job, step.name, "in_progress")
        try:
            if state.assembling:
                return await job.take(step, state, last=True)
            taken = await job.take(step, state, self._step_timeout)
            # A workflow that lacks some of its steps has said so, and its results are of use.
            if not taken.reason:
                job.overrule(taken, _what_the_records_show(taken))
            return taken
        finally:
            taken = job.result.steps[step.name]
            await self._tell(job, step.name, taken.status, taken.reason)

    async def _tell(
        self, job: Job, step: str, status: StepStatus, reason: str | None = None
    ) -> None:
        number, total = self._numbers[step], len(self._numbers)
        job.stack.emit(
            "state", step, plan=self.name, status=status, reason=reason, number=number, total=total
        )
        if self._on_event is not None:
            event = PlanEvent(self.name, step, status, reason, number, total)
            try:
                await job.hook(self._on_event, event)
            except Exception as error:
                log.warning("The on_event of %s raised %s.", self.name, type(error).__name__)


def _what_the_records_show(step: StepResult) -> str | None:
    """Why a step that returned has failed all the same, whatever its content says."""
    if step.tools and (last := step.tools[-1]).error:
        return f"the tool {last.name} raised {last.error}"
    if not step.calls:
        return None
    call = step.calls[-1]
    if call.status in ("error", "timeout"):
        return f"its last call failed with {call.error}"
    cut = _CUT_SHORT.get(call.finish_reason or "")
    return cut and f"its last reply was {cut}"
