"""`parallel`: all steps take the same input, side by side."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from resilience.agents.errors import InputError
from resilience.agents.workflows.base import Shared, Workflow
from resilience.agents.workflows.job import Job
from resilience.agents.workflows.steps import as_step, as_steps
from resilience.agents.workflows.waiting import out_of_time, side_by_side

MAX_CONCURRENCY = 1000


class parallel(Workflow):
    """Runs steps on threads or, through `acall`, as tasks.

    Its content is that of each step that completed, by name, or what `aggregate` makes of that.
    """

    def __init__(
        self,
        steps: Mapping[str, Any] | Iterable[Any],
        *,
        fail_fast: bool = False,
        aggregate: Any = None,
        concurrency: int = 32,
        **options: Unpack[Shared],
    ) -> None:
        if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise InputError(f"concurrency is 1 to {MAX_CONCURRENCY:,}, not {concurrency!r}.")
        self._aggregate = [] if aggregate is None else [as_step(aggregate, "aggregate")]
        super().__init__(as_steps(steps, "parallel"), self._aggregate, options)
        self._fail_fast = fail_fast
        self._workers = min(concurrency, len(self.steps))

    def check_ready(self) -> None:
        super().check_ready()
        for step in self._aggregate:
            step.check_follows(self.name, {each.name for each in self.steps})

    async def _perform(self, job: Job, value: Any) -> Any:
        waiting = deque(self.steps)

        async def work() -> None:
            # One branch's refusal at the cost cap does not stop the rest: a cheaper one may fit.
            while waiting and not await job.interruption():
                try:
                    step = waiting.popleft()
                except IndexError:
                    return
                taken = await job.take(step, value)
                if self._fail_fast:
                    job.raise_if_failed(taken)

        usually, job.punctual = job.punctual, True
        await side_by_side(job.port, work, self._workers, job.run.time_left)
        job.punctual = usually
        job.skip_the_rest()
        if self._fail_fast and job.result.stopped == "timeout":
            raise job.result.error or out_of_time()
        content = job.result.results
        if content and self._aggregate:
            return await job.must_take(self._aggregate[0], content, last=True)
        return content
