"""The log of what operators have changed by hand."""

from dataclasses import dataclass
from datetime import UTC, datetime

from resilience.store.namespace import Namespace


@dataclass(frozen=True)
class Change:
    time: datetime
    by: str
    action: str
    """Such as "budgets set" or "breakers open"."""
    target: str
    reason: str | None


def changes(namespace: Namespace, most: int) -> list[Change]:
    return [
        Change(datetime.fromtimestamp(entry.pop("time"), UTC), **entry)
        for entry in namespace.changes(most)
    ]
