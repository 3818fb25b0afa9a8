"""`pipeline`: each step takes what the one before it gave."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Any, Literal, Unpack

from resilience.agents.errors import InputError
from resilience.agents.workflows.base import Shared, Workflow, checked_hook
from resilience.agents.workflows.job import Job
from resilience.agents.workflows.steps import Step, as_steps


class pipeline(Workflow):
    """Runs steps in order. When one fails, "abort" raises and "skip" hands its input on.

    `before_step(name, input, results)` may give a step another input, or None to leave it.
    """

    def __init__(
        self,
        *steps: Any,
        before_step: Callable[[str, Any, Mapping[str, Any]], Any] | None = None,
        on_step_failure: Literal["abort", "skip"] = "abort",
        **options: Unpack[Shared],
    ) -> None:
        if on_step_failure not in ("abort", "skip"):
            raise InputError(f'on_step_failure is "abort" or "skip", not {on_step_failure!r}.')
        is_table = len(steps) == 1 and isinstance(steps[0], Mapping | list)
        super().__init__(as_steps(steps[0] if is_table else steps, "pipeline"), (), options)
        self._before_step = checked_hook("before_step", before_step)
        self._aborts = on_step_failure == "abort"

    def _receivers(self) -> Sequence[Step]:
        return () if self._before_step else self.steps[:1]

    def check_ready(self) -> None:
        super().check_ready()
        for before, step in pairwise(() if self._before_step else self.steps):
            if (given := before.output_names()) is not None:
                step.check_follows(before.name, given)

    async def _perform(self, job: Job, value: Any) -> Any:
        results: dict[str, Any] = {}
        view = MappingProxyType(results)
        for step in self.steps:
            if (interruption := await job.interruption()) and self._aborts:
                raise interruption
            if job.result.stopped and not self._aborts:
                break
            given = self._before_step and await job.hook(self._before_step, step.name, value, view)
            taken = await job.take(step, value if given is None else given)
            if taken.status == "completed":
                value = results[step.name] = taken.content
            elif self._aborts:
                job.raise_if_failed(taken)
        return value if results else None
