"""A step: an agent, a workflow or a function, and how each takes its input."""

from collections.abc import Collection, Iterable, Mapping
from inspect import iscoroutinefunction, signature
from typing import Any

from budgets.labels import label_value
from budgets.options import Duration, seconds
from resilience.agents.agent import Agent, call_agent, parameters_of, prepared_for
from resilience.agents.errors import InputError, SkipStep
from resilience.agents.results import fields_of
from resilience.agents.workflows.results import PlanState, WorkflowResult
from resilience.agents.workflows.waiting import off_the_loop, outcome
from resilience.core.port import Port
from resilience.stack import Stack


class Composite:
    """What a step needs of a workflow."""

    name: str
    stack: Stack | None

    def check(self, value: Any) -> None:
        """Raise what can be known to go wrong with this input, before anything is spent."""
        raise NotImplementedError

    def check_ready(self) -> None:
        """The same, for whatever input."""
        raise NotImplementedError

    def check_fed(self, names: Collection[str], spare: bool, context: str) -> None:
        """The same, for an input of which only the names of its fields are known."""
        raise NotImplementedError

    def parameter_names(self) -> set[str] | None:
        """The keys of an input that it can use. None if a function gets the input."""
        raise NotImplementedError

    async def run(self, port: Port, value: Any) -> WorkflowResult:
        raise NotImplementedError


class Step:
    """A step with a name, a time limit, or the `@tool`s that must run for it to complete."""

    def __init__(
        self,
        action: Any,
        *,
        name: str | None = None,
        timeout: Duration | None = None,
        requires: Any = (),
    ) -> None:
        if isinstance(action, Agent) or not callable(action):
            raise InputError(
                "A step is an agent's class, a workflow or a function, "
                f"not {type(action).__name__}{f' (for {name!r})' if name else ''}."
            )
        self.action = action
        self.agent = action if isinstance(action, type) and issubclass(action, Agent) else None
        self.workflow = action if isinstance(action, Composite) else None
        usual = action.name if self.workflow else getattr(action, "__name__", "<lambda>")
        self.name = label_value("step", name or usual.replace("<lambda>", "step"))
        if not (self.agent or self.workflow):
            _check_takes_input(action, self.name)
        self.timeout = None if timeout is None else seconds(timeout, "timeout")
        tools = [requires] if isinstance(requires, str) or callable(requires) else requires
        self.requires = tuple(getattr(each, "__name__", each) for each in tools)
        self._is_async = iscoroutinefunction(action) or iscoroutinefunction(type(action).__call__)

    @property
    def stack(self) -> Stack | None:
        owner = self.agent or self.workflow
        return owner.stack if owner else None

    def check_ready(self) -> None:
        if self.agent:
            parameters_of(self.agent)
            prepared_for(self.agent)
        elif self.workflow:
            self.workflow.check_ready()

    def check(self, value: Any) -> None:
        if self.agent:
            parameters_of(self.agent).checked(self._arguments(value))
        elif self.workflow:
            self.workflow.check(value)

    def check_fed(self, names: Collection[str], spare: bool, context: str) -> None:
        """Check that these names, and a `spare` value with no name, fill an agent's parameters."""
        if self.agent:
            parameters = parameters_of(self.agent)
            if missing := [name for name in parameters.required if name not in names][spare:]:
                raise parameters.missing(missing, context)
        elif self.workflow:
            self.workflow.check_fed(names, spare, context)

    def check_follows(self, source: str, names: set[str]) -> None:
        """Check that it can take the content of `source`, which has these fields."""
        spare = self.agent is None or names.isdisjoint(self.parameter_names() or ())
        self.check_fed(names, spare, f", which {source} does not give")

    def parameter_names(self) -> set[str] | None:
        if self.agent:
            return {*parameters_of(self.agent).names}
        return self.workflow.parameter_names() if self.workflow else None

    def output_names(self) -> set[str] | None:
        """The fields of its content, where they are known before it runs."""
        if self.agent is None or self.agent.process_response is not Agent.process_response:
            return None
        return {*self.agent.schema.model_fields} if self.agent.schema else set()

    async def run(self, port: Port, value: Any, time_left: float) -> Any:
        if self.workflow:
            return await self.workflow.run(port, value)  # which keeps the deadline itself
        started: Any
        if self.agent:
            started = call_agent(self.agent, port, **self._arguments(value))
            if not port.is_async:
                return await started
        elif port.is_async and not self._is_async:
            started = off_the_loop(self.action, value)
        else:
            started = self.action(value)
        return await outcome(port, started, time_left)

    def _arguments(self, value: Any) -> dict[str, Any]:
        """An agent takes the fields that it has parameters for or, with none, the whole value."""
        assert self.agent is not None
        parameters, fields = parameters_of(self.agent), fields_of(value)
        named = {name: fields[name] for name in parameters.names if name in fields}
        if isinstance(value, PlanState):
            for name in parameters.required:
                if name in value.steps and name not in named:
                    if not value.assembling:
                        raise SkipStep(f"it needs {name!r}, which did not complete")
                    named[name] = value.steps[name].summary
            value = None if fields_of(value.input) else value.input
        elif named:
            return named
        free = [name for name in parameters.required or parameters.names[:1] if name not in named]
        return named | {free[0]: value} if free and value is not None else named


def _check_takes_input(function: Any, name: str) -> None:
    try:
        signature(function, follow_wrapped=False).bind(None)
    except TypeError as misfit:
        raise InputError(
            f"The step {name!r} must take one argument, its input: {misfit}."
        ) from None
    except ValueError:
        pass  # Some built-ins have no signature.


def as_step(given: Any, name: str | None = None) -> Step:
    if not isinstance(given, Step):
        return Step(given, name=name)
    return Step(
        given.action, name=name or given.name, timeout=given.timeout, requires=given.requires
    )


def as_steps(given: Mapping[str, Any] | Iterable[Any], owner: str) -> list[Step]:
    """Steps with distinct names, from a mapping by name or from a list."""
    if isinstance(given, Mapping):
        if odd := [name for name in given if not (name and isinstance(name, str))]:
            raise InputError(f"The steps of {owner} are named by text, not by {odd[0]!r}.")
        steps = [as_step(each, name) for name, each in given.items()]
    elif isinstance(given, Iterable):
        steps = [as_step(each) for each in given]
    else:
        raise InputError(f"{owner} takes a list or mapping of steps, not {type(given).__name__}.")
    if not steps:
        raise InputError(f"{owner} is empty: give it at least one step.")
    uses: dict[str, int] = {}
    for step in steps:
        base = step.name
        while step.name in uses:
            uses[base] += 1
            step.name = f"{base}_{uses[base]}"
        uses[step.name] = 1
    return steps
