"""Things that happen besides calls and runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
