"""`router`: a classifier chooses the step that takes the input."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, Unpack

from resilience.agents.errors import InputError, UnknownRouteError
from resilience.agents.results import fields_of
from resilience.agents.workflows.base import Shared, Workflow
from resilience.agents.workflows.job import Job
from resilience.agents.workflows.steps import Step, as_step, as_steps


class router(Workflow):
    """The classifier gives a route's name, or something that has it as `field`.

    `default`, a route's name or a step, takes unknown routes, and those whose `confidence` is
    below the threshold.
    """

    def __init__(
        self,
        classifier: Any,
        routes: Mapping[Any, Any],
        *,
        default: Any = None,
        field: str = "route",
        confidence_threshold: float | None = None,
        **options: Unpack[Shared],
    ) -> None:
        if not isinstance(routes, Mapping):
            raise InputError(f"routes must map names to steps, not be a {type(routes).__name__}.")
        steps = as_steps({_name(key): step for key, step in routes.items()}, "router")
        self._routes = {step.name: step for step in steps}
        self._loosely = {step.name.casefold(): step for step in steps}
        self._default = None
        if isinstance(default, str | Enum):
            self._default = self._find(_name(default))
            if self._default is None:
                raise self._unknown(_name(default), "The router's default is")
        elif default is not None:
            self._default = as_step(default, "default")
            steps.append(self._default)
        if confidence_threshold is not None:
            if not isinstance(confidence_threshold, int | float):
                raise InputError(f"confidence_threshold is a number, not {confidence_threshold!r}.")
            if self._default is None:
                raise InputError("confidence_threshold needs a default, for what falls below it.")
        self._classifier, self._choices = as_step(classifier, "classifier"), steps
        self._field, self._threshold = field, confidence_threshold
        super().__init__([self._classifier], steps, options)
        if (names := self._classifier.output_names()) is not None:
            self._check_fields(names)

    def _check_fields(self, names: Any) -> None:
        needed = [self._field] * bool(names) + ["confidence"] * (self._threshold is not None)
        for name in needed:
            if name not in names:
                raise InputError(f"The classifier of {self.name} gives no field {name!r}.")

    def _receivers(self) -> Sequence[Step]:
        return self._every_step

    def check(self, value: Any) -> None:
        self._classifier.check(value)
        problems = []
        for step in self._choices:  # A route that this input does not suit may not be chosen.
            try:
                return step.check(value)
            except InputError as problem:
                problems.append(problem)
        raise problems[0]

    def check_fed(self, names: Collection[str], spare: bool, context: str) -> None:
        self._classifier.check_fed(names, spare, context)

    async def _perform(self, job: Job, value: Any) -> Any:
        step = self._choose(await job.must_take(self._classifier, value))
        job.result.route = step.name
        if interruption := await job.interruption():
            raise interruption
        job.stack.emit("delegation", step.name, router=self.name)
        return await job.must_take(step, value)

    def _choose(self, verdict: Any) -> Step:
        fields = fields_of(verdict)
        self._check_fields(fields)
        name = _name(fields[self._field] if fields else verdict)
        try:
            sure = self._threshold is None or float(fields["confidence"] or 0) >= self._threshold
        except (TypeError, ValueError):
            raise InputError(f"The confidence of {self.name}'s classifier is no number.") from None
        step = (self._find(name) if sure else None) or self._default
        if step is None:
            raise self._unknown(name, "The router has no default, and its classifier chose")
        return step

    def _find(self, name: str) -> Step | None:
        """A model may answer "Billing." for "billing"."""
        return self._routes.get(name) or self._loosely.get(name.strip(" \t\r\n.\"'`").casefold())

    def _unknown(self, name: str, how: str) -> UnknownRouteError:
        message = f"{how} {name!r:.60}. The routes are {', '.join(self._routes):.400}."
        return UnknownRouteError(message, route=name)


def _name(key: object) -> str:
    return str(key.value if isinstance(key, Enum) else key)
