"""Where a budget stands, and where it is heading."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from budgets.ledger import from_units, to_units


@dataclass(frozen=True)
class BudgetStatus:
    """One limit on one ledger, in its current period. Amounts are in its `unit`."""

    period: str
    scope: dict[str, str]
    unit: str
    enforcement: str
    limit: Decimal | None
    spent: Decimal
    held: Decimal
    """For attempts in flight."""
    unconfirmed: Decimal
    """What attempts with an unknown outcome may have cost beyond their estimates."""
    started_at: datetime | None
    resets_at: datetime | None
    set_by_hand: bool = False
    limit_known: bool = True
    """False if `limit` is None only because no call has yet asked the code's function for it."""

    @property
    def used(self) -> Decimal:
        """What counts against the limit, apart from holds."""
        return self._sum(self.spent, self.unconfirmed if self.enforcement == "hard" else Decimal())

    @property
    def remaining(self) -> Decimal | None:
        if self.limit is None:
            return None
        taken = self._sum(self.used, self.held)
        return from_units(self.unit, max(self._units(self.limit) - self._units(taken), 0))

    @property
    def exceeded(self) -> bool:
        return self.limit is not None and self.used >= self.limit

    @property
    def is_idle(self) -> bool:
        return not (self.spent or self.held or self.unconfirmed)

    def _units(self, amount: Decimal) -> int:
        return to_units(self.unit, amount)

    def _sum(self, *amounts: Decimal) -> Decimal:
        return from_units(self.unit, sum(map(self._units, amounts)))


@dataclass(frozen=True)
class Forecast:
    """What happens if spending goes on at the period's average rate so far."""

    period: str
    scope: dict[str, str]
    unit: str
    limit: Decimal | None
    spent: Decimal
    projected: Decimal | None
    """The spend at the period's end. None for a total, which has no end."""
    limit_reached_at: datetime | None
    """None if it will not be reached in this period; the present, if it has been."""
    resets_at: datetime | None


def forecast(status: BudgetStatus, now: datetime) -> Forecast:
    projected, reached_at = None, now if status.exceeded else None
    if status.started_at and status.resets_at:
        start = status.started_at.timestamp()
        elapsed_ms = max(round((now.timestamp() - start) * 1000), 1000)
        length_ms = round((status.resets_at.timestamp() - start) * 1000)
        spent = to_units(status.unit, status.spent)
        projected = from_units(status.unit, spent * length_ms // elapsed_ms)
        if status.limit is not None and spent and not status.exceeded:
            room = to_units(status.unit, status.limit) - to_units(status.unit, status.used)
            if (wait_ms := room * elapsed_ms // spent) <= length_ms - elapsed_ms:
                reached_at = now + timedelta(milliseconds=wait_ms)
    facts = (status.period, status.scope, status.unit, status.limit, status.spent)
    return Forecast(*facts, projected, reached_at, status.resets_at)
