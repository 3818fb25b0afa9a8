"""Records, as they come back from their rows."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

from pydantic_core import from_json

from budgets.usage import Usage
from resilience.core.events import Event
from resilience.core.records import AttemptRecord, CallRecord, Span
from resilience.history import rows

Details = Literal["stored", "purged", "never stored"]

LOST = "lost"
"""The error kind of a call or run whose worker died."""


class Stored(Span):
    details: Details = "never stored"
    """What became of the metadata, request, reply or data."""

    def _restore(self, row: Mapping[Any, Any], fields: tuple[str, ...], values: list[Any]) -> Any:
        self.__dict__ = dict(zip(fields, values, strict=False))
        self.id, self.root_id = row["id"], row["root_id"] or row["id"]
        self.status, self.duration_ms = row["status"], row["duration_ms"]
        if row["seen"] is not None and self.status == "error" and self.error is None:
            self.error_class, self.error_kind = "WorkerLost", LOST
            self.error = "Its worker stopped before it ended."
        if row["marks"] & rows.HAD_DETAILS:
            self.details = "purged" if row["details"] is None else "stored"
        details = from_json(row["details"]) if row["details"] else {}
        self.metadata = details.get("metadata")
        return details


class StoredCall(Stored, CallRecord):
    """A `CallRecord` from the history, with its request and reply if they were stored."""

    FIELDS = (*CallRecord.FIELDS, "details")  # type: ignore[assignment]

    def __init__(self, row: Mapping[Any, Any]) -> None:
        values, attempts = from_json(row["data"])
        details = self._restore(row, rows.CALL_FIELDS, values)
        self.tool_calls = tuple(self.tool_calls)
        self.streaming, self.time_to_first_token_ms = bool(row["streaming"]), row["first_token_ms"]
        self.used_fallback = bool(row["marks"] & rows.FALLBACK)
        self.cache_hit = bool(row["marks"] & rows.CACHE_HIT)
        self.attempts = [_attempt(*each) for each in attempts]
        self.request: dict[str, Any] | None = details.get("request")
        self.reply: Any = details.get("reply")
        """The provider's reply as JSON or, of a stream, its text."""
        self.sent: list[str] | None = details.get("sent")
        """The kind of route, the wire format and the endpoint that the request went by."""
        self._incomplete: str | None = details.get("incomplete")

    @property
    def replay_of(self) -> str | None:
        return self.labels.get("replay_of")

    @property
    def why_not_replayable(self) -> str | None:
        if self.details == "purged":
            return "its details were purged"
        if self.sent is None:
            return "its request was never stored, which takes History(prompts=True)"
        if self.sent[0] == "function":
            return "it was a function's call, and no request was seen inside it"
        return self._incomplete


class StoredEvent(Stored, Event):
    """A run, a notice, or an event such as a tool's execution."""

    FIELDS = (*Event.FIELDS, "run_id", "details")  # type: ignore[assignment]

    def __init__(self, row: Mapping[Any, Any]) -> None:
        values, figures = from_json(row["data"])
        details = self._restore(row, rows.SPAN_FIELDS, values)
        self.kind, self.name, self.namespace = row["kind"], row["name"], row["namespace"]
        self.run_id: str | None = row["run_id"] or None
        """The id that a run was given, by which workers share it."""
        self.data = details.get("data", figures)


def _attempt(usage: Any, values: list[Any]) -> AttemptRecord:
    attempt = object.__new__(AttemptRecord)
    attempt.__dict__ = dict(zip(rows.ATTEMPT_FIELDS, values, strict=False))
    attempt.tool_calls = tuple(attempt.tool_calls)
    if attempt.cost_attos is not None:
        attempt.cost_attos = attempt.cost_attos[0], attempt.cost_attos[1]
    if usage is not None:
        attempt.usage = Usage(*usage) if isinstance(usage, list) else _usage(usage)
    return attempt


def _usage(values: dict[str, Any]) -> Usage:
    cost = values.pop("cost", None)
    extras = tuple((each.pop("model"), _usage(each)) for each in values.pop("extras", ()))
    return Usage(**values, cost=None if cost is None else Decimal(cost), extras=extras)
