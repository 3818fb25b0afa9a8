"""What a destination receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from resilience.core.records import _plain, new_id

EVENTS = (
    *("budget_warning", "budget_soft_limit", "budget_hard_limit"),
    *("breaker_opened", "breaker_closed", "provider_failure", "expensive_call", "slow_call"),
    *("store_lost", "store_back", "store_restored"),
)

PAYLOAD_VERSION = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    """Something that an operator should know. It holds no prompt, reply or key."""

    kind: str
    """One of `EVENTS`, "digest" or "test"."""
    namespace: str
    summary: str
    """One line: what happened, to whom, and the figures."""
    advice: str = ""
    """What follows from it, and when it ends."""
    command: str = ""
    """The shell command that acts on it."""
    scope: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    alerts: tuple["Alert", ...] = ()
    """What a digest stands for."""
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(default_factory=new_id)
    """The same if the alert is ever sent again, by any worker."""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.summary, self.advice, self.command)))

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """The alert as JSON-ready values. Money is a decimal string, so that it stays exact."""
        return {
            "version": PAYLOAD_VERSION,
            "id": self.id,
            "kind": self.kind,
            "time": self.time.isoformat(),
            "namespace": self.namespace,
            "scope": dict(self.scope),
            "details": {name: _plain(value) for name, value in self.details.items()},
            "text": self.text,
            "command": self.command,
            "alerts": [each.to_dict() for each in self.alerts],
        }
