"""A worker's side of `leases.lua`: its attempts in flight, and settlements not yet delivered."""

import threading
from collections import deque
from collections.abc import Awaitable, Sequence
from itertools import chain, islice
from time import monotonic
from typing import Any

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import BLOCKING, Port, drive
from resilience.core.process import renew_after_fork
from resilience.core.records import new_id
from resilience.store.base import Argument, Script
from resilience.store.crowds import Crowds
from resilience.store.memory import Memory
from resilience.store.namespace import Namespace
from resilience.store.notices import parse_notice
from resilience.store.tickets import BATCH, VOID, Backlog, Owed, Ticket

UNCOUNTED, RESTORING = -1, -2

_RUSH = 0.001
"""Seconds since the last script within which a task expects others to ask too."""

Settlement = tuple[int, str, Ticket | None]


class Leases:
    def __init__(self, namespace: Namespace, script: Script, term: float) -> None:
        self._namespace = namespace
        self._embedded = not namespace.store.is_remote
        self.script = script
        self.term_ms = max(round(term * 1000), 1)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.worker = new_id()[-24:]
        self.open: dict[int, Ticket] = {}
        self.unsent: deque[Settlement] = deque()
        self.last_contact = 0.0
        self.scripts = UNCOUNTED if self._embedded else 0
        """How many of our scripts we know the store to have run."""
        self.forgotten = False
        """The store has run fewer, and must be restored."""
        self.memory = Memory(self._namespace)
        self._lost_below = 0
        self._lock: Any = threading.RLock()
        self._next_id = 1
        self._fence = 0
        self._awaited: dict[int, None] = {}
        self._travelling: dict[int, list[Settlement]] = {}
        self._crowds = Crowds(self)

    @property
    def owes(self) -> bool:
        return bool(self.unsent or self._travelling)

    @property
    def is_inside(self) -> bool:
        """Whether a finalizer or signal handler has interrupted this thread in our lock."""
        return bool(self._lock._is_owned())

    def adopt(self, ticket: Ticket) -> None:
        """Take on an attempt that the store did not admit, so that it is charged all the same."""
        with self._lock:
            ticket.id = self._next_id
            self._next_id += 1
        ticket.worker, ticket.orphan = self.worker, True
        self.open[ticket.id] = ticket

    def settle(self, ticket: Ticket, result: str) -> None:
        """Queue a result. Only the first counts, and none in a child that inherited the ticket."""
        if ticket.worker is self.worker and self.open.pop(ticket.id, None) is not None:
            self.unsent.append((ticket.id, result, ticket))

    def backlog(self) -> Backlog:
        with self._lock:
            batches = [*self._travelling.values(), self.unsent.copy()]
        entries = [
            Owed(number, result, ticket.as_orphan(), ticket.orphan or number < self._lost_below)
            if ticket
            else Owed(number, result, "", False)
            for batch in batches
            for number, result, ticket in batch
        ]
        return Backlog(self.worker, self._fence, self.scripts, entries)

    def forget(self, ids: set[int]) -> None:
        with self._lock:
            queued = [self.unsent.popleft() for _ in range(len(self.unsent))]
            self.unsent.extendleft(each for each in reversed(queued) if each[0] not in ids)

    def replay(self, backlog: Backlog) -> None:
        """Deliver another worker's settlements. Blocks."""
        worker, fence, scripts, entries = backlog
        forgotten = False
        while entries:
            batch = entries[:BATCH]
            args: list[Argument] = [worker, fence, 0, 0 if forgotten else scripts]
            args.append(len(batch))
            for number, result, as_orphan, is_orphan in batch:
                args += number, result, as_orphan if is_orphan or forgotten else ""
            reply = drive(self._namespace.run(BLOCKING, self.script, args))
            if reply == "forgotten":
                forgotten = True
                continue
            entries = entries[BATCH:]
            told = reply[-2]
            self.memory.reports.append((self.scripts, reply[told:-2]))
            self.announce(reply[:told])

    def lose_track(self) -> tuple[list[Ticket], set[int]]:
        """From now on, any earlier lease may be missing. Gives those in flight, and those owed."""
        self._lost_below = self._next_id
        in_flight = [ticket for ticket in list(self.open.values()) if not ticket.orphan]
        return in_flight, {entry.id for entry in self.backlog().entries}

    def ask(self, port: Port, ticket: Ticket) -> Awaitable[None]:
        """Get the ticket its verdict. Callers that ask at the same time share a request."""
        if port.is_async:
            # The embedded store never makes a task wait, so there a rush is known by its pace.
            rush = self._embedded and self.open and monotonic() - self.last_contact < _RUSH
            if rush or self._awaited or self._crowds.gathering:
                return self._crowds.ask_as_task(port, ticket)
        elif self._embedded and not (self.is_inside or self._namespace.store.is_inside):
            return self._crowds.ask_as_thread(port, ticket)
        return self.exchange(port, (ticket,), again=ticket.raced)

    async def exchange(
        self, port: Port, tickets: Sequence[Ticket], *, again: bool, later: list[str] | None = None
    ) -> None:
        """One round trip: deliver queued settlements, then ask for these admissions.

        With `again`, settlements that other requests are carrying go too, which is quicker than
        waiting for those requests and cannot deadlock with a loop on this thread. Notices are
        announced, or added to `later` by a caller that holds a lock, since listeners may be slow.
        """
        unsent, travelling, awaited = self.unsent, self._travelling, self._awaited
        carried: list[Settlement] = []
        asking: list[Argument] = []
        settlements, answered = carried, False
        try:
            with self._lock:
                raced = not again and (len(unsent) > BATCH or bool(travelling))
                if unsent:
                    travelling[id(carried)] = carried
                    while unsent and len(carried) < BATCH:
                        carried.append(unsent.popleft())
                if again:
                    others = (batch for batch in travelling.values() if batch is not carried)
                    settlements = [*islice(chain.from_iterable(others), BATCH * 16), *carried]
                for ticket in tickets:
                    ticket.id = number = self._next_id
                    ticket.worker, ticket.verdict = self.worker, "stale"
                    awaited[number], self._next_id = None, number + 1
                    asking += number, ticket.need, ticket.plan
                floor = max(self._fence, next(iter(awaited), self._next_id))
            args: list[Argument] = [self.worker, floor, self.term_ms, self.scripts]
            args.append(len(settlements))
            for number, result, settled in settlements:
                if settled and (settled.orphan or number < self._lost_below):
                    args += number, result, settled.as_orphan()
                else:
                    args += number, result, ""
            args += asking
            reply = await self._namespace.run(port, self.script, args)
            notices = self._read(reply, tickets, raced)
            answered = True
        finally:
            with self._lock:
                if not answered:
                    # The script may have run, or may yet. Shut it out and undo what it admitted.
                    unsent.extendleft(reversed(carried))
                    for ticket in tickets[: len(asking) // 3]:
                        self._fence, ticket.verdict, ticket.admitted = self._next_id, "stale", False
                        self.open.pop(ticket.id, None)
                        unsent.append((ticket.id, VOID, None))
                travelling.pop(id(carried), None)
                for ticket in tickets:
                    awaited.pop(ticket.id, None)
        if later is not None:
            later += notices
        elif notices:
            self.announce(notices)

    def _read(self, reply: Any, tickets: Sequence[Ticket], raced: bool) -> list[str]:
        """Give the tickets their verdicts. What is left is notices."""
        if type(reply) is str:
            self.forgotten = True
            message = f"The store at {self._namespace.store.name} is being restored"
            raise StoreUnavailableError(message, worth_repeating=True, forgotten=True)
        self.last_contact = monotonic()
        number, told = reply.pop(), reply.pop()
        if len(reply) > told:
            self.memory.reports.append((number, reply[told:]))
        if 0 <= self.scripts < number:
            self.scripts = number
        for index, ticket in enumerate(tickets):
            ticket.verdict = verdict = reply[index]
            ticket.raced = raced
            if verdict[0] in "op":
                ticket.admitted = True
                ticket.grant = 0 if verdict == "ok 0" else int(verdict.partition(" ")[2])
                self.open[ticket.id] = ticket
        notices: list[str] = reply[len(tickets) : told]
        return notices

    def announce(self, notices: list[str]) -> None:
        for entry in notices:
            self._namespace.notify(parse_notice(entry, self._namespace.name))
