"""A worker's side of `leases.lua`: its attempts in flight, and settlements not yet delivered."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple, Self

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import BLOCKING, Port, drive
from resilience.core.process import renew_after_fork
from resilience.core.records import new_id
from resilience.store.base import Argument, Script
from resilience.store.memory import Memory
from resilience.store.namespace import Namespace
from resilience.store.notices import parse_notice

BATCH = 64
"""The most admissions, and the most settlements, in one script: it then runs for a few ms."""

VOID = "void 0 0 0 0 0 0 - ".replace(" ", "\0")
"""The result of an attempt that never left."""

UNCOUNTED, RESTORING = -1, -2

Settlement = tuple[int, str, "Ticket | None"]
_Crowd = list[tuple["Ticket", "asyncio.Future[None]"]]


class Ticket:
    """A request for admission and, once it is admitted, the lease."""

    id = 0
    worker = ""
    verdict = "stale"
    admitted = False
    grant = 0
    raced = False
    """When it was refused, another request was still delivering settlements."""
    standby: "Ticket | None" = None
    """Its lease in local state, when the store was away."""
    orphan = False
    """The store may have no lease for it."""

    def __init__(self, plan: str, need: str) -> None:
        self.plan = plan
        self.need = need

    def as_orphan(self) -> str:
        return f"{self.grant} {self.need}\n{self.plan}"


class Owed(NamedTuple):
    id: int
    result: str
    as_orphan: str
    is_orphan: bool


class Backlog(NamedTuple):
    """A worker's undelivered settlements, in a form that another process can deliver."""

    worker: str
    fence: int
    scripts: int
    entries: list[Owed]

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        worker, fence, scripts, entries = fields
        return cls(worker, fence, scripts, [Owed(*entry) for entry in entries])


class Leases:
    def __init__(self, namespace: Namespace, script: Script, term: float) -> None:
        self._namespace = namespace
        self.script = script
        self.term_ms = max(round(term * 1000), 1)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.worker = new_id()[-24:]
        self.open: dict[int, Ticket] = {}
        self.unsent: deque[Settlement] = deque()
        self.last_contact = 0.0
        self.scripts = 0 if self._namespace.store.is_remote else UNCOUNTED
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
        self._crowds: dict[asyncio.AbstractEventLoop, _Crowd] = {}
        self._tasks: set[asyncio.Task[None]] = set()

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
            self.memory.reports.append((self.scripts, reply[-2]))
            self._announce(reply[:-2])

    def lose_track(self) -> tuple[list[Ticket], set[int]]:
        """From now on, any earlier lease may be missing. Gives those in flight, and those owed."""
        self._lost_below = self._next_id
        in_flight = [ticket for ticket in list(self.open.values()) if not ticket.orphan]
        return in_flight, {entry.id for entry in self.backlog().entries}

    async def ask(self, port: Port, ticket: Ticket) -> None:
        """Get the ticket its verdict. Tasks that ask while another is waiting share one request."""
        if not (port.is_async and self._awaited):
            return await self.exchange(port, (ticket,), again=ticket.raced)
        loop = asyncio.get_running_loop()
        crowd = self._crowds.get(loop)
        if crowd is None or len(crowd) >= BATCH:
            crowd = self._crowds[loop] = []
            task = loop.create_task(self._ask_together(port, loop, crowd))
            self._tasks.add(task)
            task.add_done_callback(lambda done: self._answer(done, crowd))
        answered: asyncio.Future[None] = loop.create_future()
        crowd.append((ticket, answered))
        try:
            await answered
        except asyncio.CancelledError:
            self.settle(ticket, VOID)
            raise

    async def _ask_together(
        self, port: Port, loop: asyncio.AbstractEventLoop, crowd: _Crowd
    ) -> None:
        if self._crowds.get(loop) is crowd:
            del self._crowds[loop]
        tickets = [ticket for ticket, answered in crowd if not answered.done()]
        await self.exchange(port, tickets, again=any(ticket.raced for ticket in tickets))

    def _answer(self, task: "asyncio.Task[None]", crowd: _Crowd) -> None:
        self._tasks.discard(task)
        if self._crowds.get(task.get_loop()) is crowd:
            del self._crowds[task.get_loop()]
        error = None if task.cancelled() else task.exception()
        for ticket, answered in crowd:
            if answered.done():
                self.settle(ticket, VOID)
            elif isinstance(error, StoreUnavailableError):
                # Each call attaches its own record to its error.
                answered.set_exception(StoreUnavailableError(str(error), **error.__dict__))
            elif error is not None:
                answered.set_exception(error)
            else:
                answered.set_result(None)

    async def exchange(self, port: Port, tickets: Sequence[Ticket], *, again: bool) -> None:
        """One round trip: deliver queued settlements, then ask for these admissions.

        With `again`, settlements that other requests are carrying go too, which is quicker than
        waiting for those requests and cannot deadlock with a loop on this thread.
        """
        unsent, travelling = self.unsent, self._travelling
        with self._lock:
            carried = [unsent.popleft() for _ in range(min(len(unsent), BATCH))] if unsent else []
            elsewhere = [each for batch in travelling.values() for each in batch] if again else []
            raced = not again and bool(travelling or unsent)
            if carried:
                travelling[id(carried)] = carried
            for ticket in tickets:
                ticket.id, ticket.worker, ticket.verdict = self._next_id, self.worker, "stale"
                self._awaited[ticket.id] = None
                self._next_id += 1
            floor = max(self._fence, next(iter(self._awaited), self._next_id))
        settlements = elsewhere[: BATCH * 16] + carried
        args: list[Argument] = [self.worker, floor, self.term_ms, self.scripts, len(settlements)]
        for number, result, settled in settlements:
            if settled and (settled.orphan or number < self._lost_below):
                args += number, result, settled.as_orphan()
            else:
                args += number, result, ""
        for ticket in tickets:
            args += ticket.id, ticket.need, ticket.plan
        reply = None
        try:
            reply = await self._namespace.run(port, self.script, args)
            if type(reply) is str:
                reply, self.forgotten = None, True
                message = f"The store at {self._namespace.store.name} is being restored"
                raise StoreUnavailableError(message, worth_repeating=True, forgotten=True)
        finally:
            with self._lock:
                travelling.pop(id(carried), None)
                for ticket in tickets:
                    del self._awaited[ticket.id]
                if reply is None:
                    # The script may have run, or may yet. Shut it out and undo what it admitted.
                    unsent.extendleft(reversed(carried))
                    if tickets:
                        self._fence = self._next_id
                        unsent.extend((ticket.id, VOID, None) for ticket in tickets)
        self.last_contact = monotonic()
        number, report = reply.pop(), reply.pop()
        if 0 <= self.scripts < number:
            self.scripts = number
        if report:
            self.memory.reports.append((number, report))
        for ticket, verdict in zip(tickets, reply, strict=False):
            ticket.verdict, ticket.raced = verdict, raced
            if verdict[0] in "op":
                ticket.admitted, ticket.grant = True, int(verdict.partition(" ")[2])
                self.open[ticket.id] = ticket
        if len(reply) > len(tickets):
            self._announce(reply[len(tickets) :])

    def _announce(self, notices: list[str]) -> None:
        for entry in notices:
            self._namespace.notify(parse_notice(entry, self._namespace.name))
