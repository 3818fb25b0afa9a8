"""A stack's dealings with its store: admission, settlement, and carrying on while it is away."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import inf
from time import monotonic
from typing import Any

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import BLOCKING, Port, drive
from resilience.core.process import Worker, renew_after_fork
from resilience.store.base import Script
from resilience.store.embedded import EmbeddedStore
from resilience.store.leases import Leases, Ticket
from resilience.store.namespace import Namespace

TICK = 0.01
"""A settlement that no admission has carried is sent within about this many seconds."""
_KEEP_TICKING = 0.25
_PROBE_EVERY = 0.25
_DECLARE_EVERY = 3600.0

sessions: "weakref.WeakValueDictionary[int, Session]" = weakref.WeakValueDictionary()


class Session:
    def __init__(
        self,
        namespace: Namespace,
        script: Script,
        lease: float,
        declarations: Sequence[Mapping[str, Any]],
    ) -> None:
        self.namespace = namespace
        self.skew = 0.0
        """How far the store's clock is ahead of ours, as last learnt."""
        self._script = script
        self._lease = lease
        self._renew_every = min(lease / 4, 2.0)
        self._declarations = declarations
        self._declared_at = -inf
        self._leases = Leases(namespace, script, lease)
        self._worker = Worker("store", self._step)
        renew_after_fork(self)
        sessions[id(self)] = self

    def start_afresh(self) -> None:
        self._deferred: deque[Callable[[], None]] = deque()
        self._ticking = False
        self._active_at = 0.0
        self.__dict__.pop("_standby", None)

    @cached_property
    def _standby(self) -> Leases:
        """Local state, for breakers and rate limits while the store is away."""
        real = self.namespace
        local = Namespace(EmbeddedStore(None), real.name, real.clock, lambda _: None)
        return Leases(local, self._script, self._lease)

    async def admit(self, port: Port, plan: str, need: str, strict: bool) -> Ticket:
        """Ask the gates. If the store is away, raise when `strict`, else decide locally."""
        ticket = Ticket(plan, need)
        try:
            if self.namespace.outage is not None:
                raise StoreUnavailableError(self.namespace.outage)
            await _decide(self._leases, port, ticket)
        except StoreUnavailableError as error:
            if strict:
                raise StoreUnavailableError(
                    f"{error}. A hard budget refuses calls until it is back; "
                    "Budget(on_store_error='allow') lets them pass."
                ) from None
            local = ticket.standby = Ticket(plan, need)
            await _decide(self._standby, port, local)
            ticket.verdict, ticket.admitted, ticket.grant = (
                local.verdict,
                local.admitted,
                local.grant,
            )
            if ticket.admitted:
                self._leases.adopt(ticket)
        finally:
            self._stay_awake()
        return ticket

    def adopt(self, plan: str, need: str) -> Ticket:
        """A ticket for spend that has happened already, which no gate can refuse."""
        ticket = Ticket(plan, need)
        self._leases.adopt(ticket)
        return ticket

    def settle(self, ticket: Ticket, result: str) -> None:
        """Queue a result, to ride on the next admission or be sent in the background."""
        if ticket.standby is not None:
            self._standby.settle(ticket.standby, result)
        self._leases.settle(ticket, result)
        self._stay_awake()

    async def deliver(self, port: Port) -> None:
        """Send queued settlements now. If that fails they stay queued."""
        if self._leases.owes and self.namespace.outage is None:
            with suppress(StoreUnavailableError):
                await self._leases.exchange(port, (), again=not self._leases.unsent)

    def defer(self, job: Callable[[], None]) -> None:
        """Run a job in the background, or before the next flush. Safe in a finalizer."""
        self._deferred.append(job)
        self._worker.wake()

    def flush(self) -> None:
        """Deliver all that is owed, or raise `StoreUnavailableError`."""
        self._run_deferred()
        if self._leases.owes:
            self.sync()

    def sync(self) -> None:
        """Bring the store up to date: settle, renew our leases, end dead workers', and declare."""
        self._run_deferred()
        try:
            self._drain()
        except StoreUnavailableError as error:
            if not error.worth_repeating:
                raise
            self._drain()
        self.namespace.recovered()
        self.declare()

    def declare(self) -> None:
        if monotonic() - self._declared_at > _DECLARE_EVERY:
            self.namespace.declare(self._declarations)
            self._declared_at = monotonic()

    def close(self) -> None:
        self._worker.stop(timeout=1)
        self._ticking = False
        self.namespace.store.close()

    def _drain(self) -> None:
        leases = self._leases
        owed = len(leases.unsent)
        drive(leases.exchange(BLOCKING, (), again=True))
        for _ in range(owed):
            if not leases.unsent:
                break
            drive(leases.exchange(BLOCKING, (), again=True))

    def _run_deferred(self) -> None:
        while self._deferred:
            with suppress(IndexError):
                self._deferred.popleft()()

    def _stay_awake(self) -> None:
        # Waking the thread for each call would be dear, so it ticks while there is traffic.
        self._active_at = monotonic()
        if not self._ticking:
            self._ticking = True
            self._worker.wake()

    def _step(self) -> float | None:
        leases = self._leases
        self._run_deferred()
        renewal_due = leases.open and monotonic() - leases.last_contact >= self._renew_every
        try:
            if renewal_due or self.namespace.outage is not None:
                self.sync()
            elif leases.unsent:
                drive(leases.exchange(BLOCKING, (), again=False))
            self.declare()
        except StoreUnavailableError:
            return _PROBE_EVERY
        self._ticking = False
        if leases.unsent or monotonic() - self._active_at < _KEEP_TICKING:
            self._ticking = True
            return 0 if len(leases.unsent) > 8 else TICK
        return self._renew_every / 2 if leases.open else None


async def _decide(leases: Leases, port: Port, ticket: Ticket) -> None:
    repeated = False
    while True:
        try:
            await leases.ask(port, ticket)
        except StoreUnavailableError as error:
            if repeated or not error.worth_repeating:
                raise
            repeated = True
            continue
        # A refusal stands only if the store had seen all that this process had settled before it.
        if ticket.admitted or not (ticket.verdict == "stale" or ticket.raced):
            return
