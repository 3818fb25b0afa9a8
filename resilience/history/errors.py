"""What can go wrong in reading the history."""

from resilience.core.errors import ResilienceError


class HistoryUnavailableError(ResilienceError):
    """The history is turned off, or its database cannot be used."""


class NotInHistoryError(ResilienceError, LookupError):
    """Nothing in the namespace has this id."""


class ReplayError(ResilienceError):
    """A call cannot be made again, and the message says why."""
