"""What all workflows share: their options, their checks and their one run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypedDict

from budgets.labels import label_value
from budgets.money import Amount, usd
from budgets.options import Duration, seconds, suggest
from resilience.agents.errors import InputError
from resilience.agents.settings import enclosing_stack, usual_stack
from resilience.agents.workflows.job import Job
from resilience.agents.workflows.results import StepResult, WorkflowResult
from resilience.agents.workflows.steps import Composite, Step
from resilience.core.port import ASYNCIO, BLOCKING, Port, drive
from resilience.stack import Stack


class Shared(TypedDict, total=False):
    """The options of every workflow."""

    stack: Stack | None
    timeout: Duration | None
    max_cost: Amount | None
    name: str


class Workflow(Composite):
    """Call it with its input, or await `acall`. An error that ends it has `.result`."""

    def __init__(self, steps: Sequence[Step], last: Sequence[Step], options: Shared) -> None:
        """`last` are further steps, which appear in the result only if they run."""
        kind, known = type(self).__name__, list(Shared.__annotations__)
        for option in options.keys() - known:
            raise InputError(f"{kind} has no option {option!r}. {suggest(option, known)}")
        self.name = label_value("name", options.get("name", kind))
        self.steps, self._every_step = steps, (*steps, *last)
        for step in last:
            if any(step.name == each.name for each in steps):
                raise InputError(
                    f"{kind} cannot have a step named {step.name!r}: it uses the name."
                )
        stack, timeout, max_cost = map(dict(options).get, ("stack", "timeout", "max_cost"))
        if not isinstance(stack, Stack | None):
            raise InputError(f"stack must be a Stack, not {type(stack).__name__}.")
        self._stack = stack
        self.timeout = None if timeout is None else seconds(timeout, "timeout")
        self.max_cost = None if max_cost is None else usd(max_cost, "max_cost")  # type: ignore[arg-type]

    @property
    def stack(self) -> Stack | None:  # type: ignore[override]
        """Its own, its workflow's, or else the first that one of its steps names."""
        named = (stack for step in self._every_step if (stack := step.stack))
        return self._stack or enclosing_stack.get() or next(named, None)

    def __call__(self, input: Any = None, /, **fields: Any) -> WorkflowResult:
        return drive(self._start(BLOCKING, input, fields))

    async def acall(self, input: Any = None, /, **fields: Any) -> WorkflowResult:
        return await self._start(ASYNCIO, input, fields)

    async def _start(self, port: Port, value: Any, fields: dict[str, Any]) -> WorkflowResult:
        if fields and value is not None:
            raise InputError(f"Give {self.name} one input, or fields by name, but not both.")
        value = fields or value
        with self._enclosing():
            self.check_ready()
            self._check_keys(value, by_name=bool(fields))
            return await self.run(port, value)

    def _check_keys(self, value: Any, by_name: bool) -> None:
        known = self.parameter_names() if isinstance(value, Mapping) else None
        # A mapping that shares no key with the parameters is the value of one of them.
        if known is not None and (by_name or not known.isdisjoint(value)):
            for name in value.keys() - known:
                advice = suggest(str(name), sorted(known))
                raise InputError(f"No step of {self.name} has the parameter {name!r}. {advice}")

    @contextmanager
    def _enclosing(self) -> Iterator[Stack]:
        stack = self.stack or usual_stack()
        token = enclosing_stack.set(stack)
        try:
            yield stack
        finally:
            enclosing_stack.reset(token)

    def check_ready(self) -> None:
        with self._enclosing():
            for step in self._every_step:
                step.check_ready()

    def _receivers(self) -> Sequence[Step]:
        """The steps that get the workflow's own input."""
        return self.steps

    def check(self, value: Any) -> None:
        for step in self._receivers():
            step.check(value)

    def check_fed(self, names: Collection[str], spare: bool, context: str) -> None:
        for step in self._receivers():
            step.check_fed(names, spare, context)

    def parameter_names(self) -> set[str] | None:
        each = [step.parameter_names() for step in self._receivers()]
        return (
            {name for names in each for name in names or ()} if each and None not in each else None
        )

    async def run(self, port: Port, value: Any) -> WorkflowResult:
        self.check(value)
        with self._enclosing() as stack:
            run = stack.run(self.name, max_cost=self.max_cost, timeout=self.timeout)
            steps = {step.name: StepResult(name=step.name) for step in self.steps}
            result = WorkflowResult(name=self.name, record=run.record, steps=steps)
            with run, run.part() as whole:
                job, began = Job(port, stack, run, whole, result), monotonic()
                try:
                    result.content = await self._perform(job, value)
                except BaseException as error:
                    job.stop("failure" if isinstance(error, Exception) else "cancelled")
                    whole.stop()  # Threads that it leaves behind must spend no more.
                    result.error = error
                    _attach(result, error)
                    raise
                finally:
                    job.skip_the_rest()
                    result.calls = whole.calls
                    result.duration_ms = (monotonic() - began) * 1000
                _conclude(result)
        return result

    async def _perform(self, job: Job, value: Any) -> Any:
        """Take the steps, and give the workflow's content."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} of {len(self.steps)} steps>"


def checked_hook(name: str, hook: Any) -> Any:
    if not (hook is None or callable(hook)):
        raise InputError(f"{name} cannot be a {type(hook).__name__}: give a function.")
    return hook


def _conclude(result: WorkflowResult) -> None:
    """Give the result its status, and let the trace say the same."""
    if result.results:
        flawed = any(s.reason and s.status != "skipped" for s in result.steps.values())
        result.status = "partial" if result.stopped or flawed else "success"
    if result.status == "error":
        result.record.status = "timeout" if result.stopped == "timeout" else "error"
    if result.status != "success":
        # Names only: a step's reason may quote a prompt.
        unfinished = [name for name, step in result.steps.items() if step.status != "completed"]
        result.record.error = f"{result.status}: {', '.join(map(str, unfinished[:20]))}"


def _attach(result: WorkflowResult, error: Any) -> None:
    """Unless the exception is frozen, or has a `result` of another meaning."""
    if isinstance(getattr(error, "result", result), WorkflowResult):
        with suppress(AttributeError):
            error.result = result
