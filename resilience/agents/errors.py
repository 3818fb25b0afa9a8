"""The errors of agents and workflows."""

from resilience.core.errors import ResilienceError


class InputError(ResilienceError, ValueError, TypeError):
    """An agent or workflow was declared or called with something missing, unknown or unusable."""


class UnknownRouteError(InputError):
    """A classifier chose a route that its router lacks, and there is no default."""

    route = ""


class OutputError(ResilienceError, ValueError):
    """A reply, which is paid for, does not fit the agent's schema. `text` is the reply."""

    text = ""


class SkipStep(ResilienceError):
    """Raised by a step to be marked as skipped, with the message as the reason."""


class StepFailedError(ResilienceError):
    """A step returned, but its records show that it did not do its work."""
