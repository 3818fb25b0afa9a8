"""Things that happen besides calls and runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from resilience.core.records import CallRecord, RunRecord, Span, Status, new_id


@dataclass(slots=True)
class Notice:
    """A change of state, such as a breaker that opened or a budget that passed a level.

    Kinds: budget_warning, budget_soft_limit, budget_hard_limit, breaker_opened, breaker_half_open,
    breaker_closed, provider_failure, store_lost, store_back, store_restored.
    """

    kind: str
    time: float
    namespace: str
    scope: Mapping[str, str] = field(default_factory=dict)
    """Whose it is: the labels of the ledger or breaker."""
    details: Mapping[str, Any] = field(default_factory=dict)
    shared: bool = False
    """The store decided it, once for the whole fleet, and keeps it in its log of notices."""


class Event(Span):
    """A tool's execution, a delegation, a change of an agent's state, or the user's own.

    Sinks also get calls, runs and notices in this shape, as the kinds "model", "run" and "notice".
    """

    FIELDS = (
        *("kind", "name", "namespace", "id", "parent_id", "root_id", "depth", "step", "task"),
        *("status", "labels", "metadata", "data"),
    )

    status: Status = "success"

    record: CallRecord | RunRecord | None = None
    """What a "model" or "run" event stands for."""

    def __init__(
        self, kind: str, name: str, namespace: str, labels: Mapping[str, str], started: float
    ) -> None:
        self.id = self.root_id = new_id()
        self.kind = kind
        self.name = name
        self.namespace = namespace
        self.labels = labels
        self.started = started
        self.data: dict[str, Any] = {}

    @classmethod
    def of(cls, item: "CallRecord | RunRecord | Notice | Self", namespace: str) -> "Event":
        if isinstance(item, Event):
            return item
        if isinstance(item, Notice):
            event = cls("notice", item.kind, namespace, item.scope, item.time)
            event.data = dict(item.details)
            return event
        kind, name = ("model", item.model) if isinstance(item, CallRecord) else ("run", item.name)
        event = cls(kind, name, namespace, item.labels, item.started)
        event.record = item
        for each in _FROM_RECORD:
            setattr(event, each, getattr(item, each))
        return event

    @property
    def step(self) -> str | None:
        return self.labels.get("step")

    @property
    def task(self) -> str | None:
        return self.labels.get("task")

    def to_dict(self) -> dict[str, Any]:
        """As JSON-ready values. For a call or a run, `data` has the rest of its record."""
        values = super().to_dict()
        if self.record is not None:
            values["data"] = {k: v for k, v in self.record.to_dict().items() if k not in values}
        return values

    def __repr__(self) -> str:
        return f"<Event {self.kind} {self.name!r} {self.status}>"


_FROM_RECORD = (
    *("id", "parent_id", "root_id", "depth", "status", "metadata", "duration_ms"),
    *("error_class", "error_kind", "error"),
)
