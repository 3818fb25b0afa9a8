"""A stack's dealings with its store: admission, settlement, and carrying on while it is away."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import BLOCKING, Port, drive
from resilience.core.process import Worker, renew_after_fork
from resilience.store.base import Patience, Script
from resilience.store.leases import Leases
from resilience.store.namespace import Namespace
from resilience.store.restoring import restore
from resilience.store.spool import Spool
from resilience.store.standby import Standby
from resilience.store.tickets import VOID, Ticket
from resilience.store.urls import state_folder

TICK = 0.01
"""A settlement that no admission has carried is sent within about this many seconds."""
_KEEP_TICKING = 0.25
_PROBE_EVERY = 0.25
_WATCH_EVERY = 1.0
_DECLARE_EVERY = 3600.0
_REPEATS = 2
"""After a restart, a request finds its connection closed, and the next finds the store empty."""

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
        self._renew_every = min(lease / 4, 2.0)
        self._declarations = declarations
        self._declared_at = -inf
        self._state_folder = state_folder()
        self._leases = Leases(namespace, script, lease)
        self._standby = Standby(namespace, script)
        self._worker = Worker("store", self._step)
        # It runs for as long as the stack is in use, so it must not keep the stack alive.
        self._watcher = Worker("watch", partial(_watch, weakref.ref(self)))
        namespace.on_trouble, namespace.on_change = self._worker.wake, self._share_change
        renew_after_fork(self)
        sessions[id(self)] = self

    def start_afresh(self) -> None:
        self._deferred: deque[Callable[[], None]] = deque()
        self._ticking = self._watching = False
        self._active_at = 0.0
        self._restoring = threading.RLock()
        self._spool = Spool(self._state_folder, self.namespace.place, self._leases)

    async def admit(self, port: Port, plan: str, need: str, strict: bool) -> Ticket:
        """Ask the gates. If the store is away, raise when `strict`, else decide locally."""
        ticket, namespace = Ticket(plan, need), self.namespace
        try:
            if namespace.trouble is not None and namespace.is_skipped(strict):
                raise StoreUnavailableError(namespace.trouble)
            await self._decide(self._leases, port, ticket)
        except StoreUnavailableError as error:
            if strict:
                raise StoreUnavailableError(
                    f"{error}. A hard budget refuses calls until it is back; "
                    "Budget(on_store_error='allow') lets them pass."
                ) from None
            local = ticket.standby = Ticket(plan, need)
            await self._decide(self._standby.leases(self._leases.memory, self.skew), port, local)
            ticket.verdict, ticket.grant = local.verdict, local.grant
            ticket.admitted = local.admitted
            if ticket.admitted and "\nb" in plan:  # Only budgets are charged afterwards.
                self._leases.adopt(ticket)
        finally:
            self._stay_awake()
        return ticket

    def adopt(self, plan: str, need: str) -> Ticket:
        """A ticket for spend that has happened already, which no gate can refuse."""
        ticket = Ticket(plan, need)
        if "\nb" in plan:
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
        leases = self._leases
        if leases.is_inside:  # A finalizer has interrupted this thread.
            return
        with suppress(StoreUnavailableError):
            await self._standby.deliver(port)
            for repeats in range(_REPEATS + 1):
                if not leases.owes or self.namespace.is_skipped(strict=False):
                    return
                try:
                    await leases.exchange(port, (), again=not leases.unsent)
                    return
                except StoreUnavailableError as error:
                    await self._prepare_to_repeat(port, error, repeats)

    async def deliver_or_keep(self, port: Port) -> None:
        """Send queued settlements or write them to disk, as this process may be ended any time."""
        await self.deliver(port)
        if self.namespace.trouble is not None and self._leases.owes and not self._leases.is_inside:
            await port.offload(self._spool.keep)

    def defer(self, job: Callable[[], None]) -> None:
        """Run a job in the background, or before the next flush. Safe in a finalizer."""
        self._deferred.append(job)
        self._worker.wake()

    def flush(self) -> None:
        """Deliver all that is owed, or keep it on disk and raise `StoreUnavailableError`."""
        self._run_deferred()
        if self._leases.owes or self._spool.files():
            self.sync()

    def sync(self) -> None:
        """Bring the store up to date: settle, renew our leases, end dead workers', and declare."""
        self._run_deferred()
        for repeats in range(_REPEATS + 1):
            try:
                self._drain()
                break
            except StoreUnavailableError as error:
                if repeats == _REPEATS or not error.worth_repeating:
                    self._spool.keep()
                    raise
        self.namespace.recovered()
        self.declare()

    def declare(self) -> None:
        if monotonic() - self._declared_at > _DECLARE_EVERY:
            self.namespace.declare(self._declarations)
            self._declared_at = monotonic()

    def close(self) -> None:
        for worker in self._worker, self._watcher, self._worker:  # Each may wake the other.
            worker.stop(timeout=1)
        self._ticking = self._watching = False
        self.namespace.store.close()

    async def _decide(self, leases: Leases, port: Port, ticket: Ticket) -> None:
        repeats = 0
        while True:
            try:
                await leases.ask(port, ticket)
            except StoreUnavailableError as error:
                await self._prepare_to_repeat(port, error, repeats)
                repeats += 1
                continue
            except BaseException:  # cancelled or interrupted, perhaps just as it was admitted
                leases.settle(ticket, VOID)
                raise
            # A refusal stands only if the store had seen all that we had settled before it.
            if ticket.admitted or not (ticket.verdict == "stale" or ticket.raced):
                return

    async def _prepare_to_repeat(
        self, port: Port, error: StoreUnavailableError, repeats: int
    ) -> None:
        """Return when it is worth asking again, or raise the error."""
        if not error.worth_repeating:
            raise error
        patience = Patience(self.namespace.store.timeout)
        if self._leases.forgotten:
            self._worker.wake()
        while self._leases.forgotten and await patience.pause(port):
            pass
        if repeats == _REPEATS or self._leases.forgotten:
            self.namespace.failed(error)
            raise error

    def _drain(self) -> None:
        leases = self._leases
        if leases.forgotten:
            with self._restoring:
                if restore(self.namespace, leases):
                    self._declared_at = -inf
        for _ in range(len(leases.unsent) + 1):
            drive(leases.exchange(BLOCKING, (), again=True))
            if not leases.unsent:
                break
        self._spool.replay()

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
        leases, namespace = self._leases, self.namespace
        self._run_deferred()
        leases.memory.take_reports()
        if self._active_at and not self._watching:
            self._watching = True
            self._watcher.wake()
        due = leases.open and monotonic() - leases.last_contact >= self._renew_every
        try:
            drive(self._standby.deliver(BLOCKING))
            if due or leases.forgotten or namespace.trouble is not None:
                self.sync()
            elif leases.unsent:
                drive(leases.exchange(BLOCKING, (), again=False))
            self.declare()
        except StoreUnavailableError as error:
            if error.worth_repeating:
                namespace.failed(error)
            return _PROBE_EVERY
        self._ticking = False
        if leases.unsent or monotonic() - self._active_at < _KEEP_TICKING:
            self._ticking = True
            return 0 if len(leases.unsent) > 8 else TICK
        return self._renew_every / 2 if leases.open else None

    def _look_around(self) -> None:
        """With or without traffic: has the store moved, forgotten us, or been changed by hand?"""
        if self.namespace.trouble is None:
            store = self.namespace.store
            store.follow()
            idle = monotonic() - self._leases.last_contact > _WATCH_EVERY / 2
            if (idle and store.is_remote) or self._spool.files():
                self.sync()
            if store.is_remote:
                self._leases.memory.catch_up()

    def _share_change(self) -> None:
        for session in list(sessions.values()):
            namespace = session.namespace
            same = namespace.place == self.namespace.place
            if same and namespace.store.is_remote and session._active_at:
                with suppress(StoreUnavailableError):
                    session._leases.memory.catch_up()


def _watch(reference: "weakref.ref[Session]") -> float | None:
    session = reference()
    if session is None:
        return None
    with suppress(StoreUnavailableError):
        session._look_around()
    return _WATCH_EVERY if session.namespace.store.is_remote else None
