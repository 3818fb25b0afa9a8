"""Local state, on which breakers and rate limits run while the store is away."""

from dataclasses import replace

from resilience.core.clock import Clock
from resilience.core.events import Notice
from resilience.core.port import Port
from resilience.core.process import renew_after_fork
from resilience.store.base import Script
from resilience.store.embedded import EmbeddedStore
from resilience.store.leases import Leases
from resilience.store.memory import Memory
from resilience.store.namespace import Namespace
from resilience.store.tickets import Ticket

_FOR_EVER = 365 * 86400.0
"""Its only worker is this process, so its leases need no renewing."""


class _StoreClock(Clock):
    """The store's time as last learnt, so that spend is kept for the right period."""

    virtual = True
    skew = 0.0

    def __init__(self, ours: Clock) -> None:
        self._ours = ours

    def time(self) -> float:
        return self._ours.time() + self.skew


class Standby:
    def __init__(self, real: Namespace, script: Script) -> None:
        self._real = real
        self._script = script
        self._clock = _StoreClock(real.clock)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._made: list[tuple[Namespace, Leases]] = []
        self._steered: object = None

    def leases(self, memory: Memory, skew: float) -> Leases:
        """Made on first use. It applies what operators had set by hand."""
        self._clock.skew = skew
        if not self._made:
            local = Namespace(EmbeddedStore(None), self._real.name, self._clock, self._pass_on)
            self._made.append((local, Leases(local, self._script, _FOR_EVER)))
        local, leases = self._made[0]
        if self._steered is not memory.hand_set:
            self._steered = memory.hand_set
            memory.set_again(local)
        return leases

    def settle(self, ticket: Ticket, result: str) -> None:
        if self._made:
            self._made[0][1].settle(ticket, result)

    async def deliver(self, port: Port) -> None:
        while self._made and (leases := self._made[0][1]).unsent and not leases.is_inside:
            await leases.exchange(port, (), again=False)

    def _pass_on(self, notice: Notice) -> None:
        # Its ledgers hold only the spend of the outage, so they have nothing true to tell.
        if not notice.kind.startswith(("budget_", "store_")):
            self._real.notify(replace(notice, shared=False))
