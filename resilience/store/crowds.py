"""Lets callers that ask at the same time share one script, most of whose cost is fixed."""

import asyncio
import threading
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import Port
from resilience.store.tickets import BATCH, VOID, Ticket

if TYPE_CHECKING:
    from resilience.store.leases import Leases

_Crowd = list[tuple[Ticket, "asyncio.Future[None]"]]


class Crowds:
    def __init__(self, leases: "Leases") -> None:
        self._leases = leases
        self.gathering: dict[asyncio.AbstractEventLoop, _Crowd] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._line: deque[Ticket] = deque()
        self._turn = threading.RLock()

    async def ask_as_thread(self, port: Port, ticket: Ticket) -> None:
        """For a store that serves one thread at a time: whoever has the turn asks for all."""
        line = self._line
        notices: list[str] = []
        ticket.verdict, ticket.error = "stale", None
        try:
            line.append(ticket)
            with self._turn:
                while ticket in line:
                    count = min(len(line), BATCH)
                    await self._ask_for(port, [line.popleft() for _ in range(count)], notices)
        except BaseException:
            with self._turn, suppress(ValueError):  # By then, whoever took it has its verdict.
                line.remove(ticket)
            raise
        self._leases.announce(notices)
        if ticket.error:
            raise ticket.error

    async def ask_as_task(self, port: Port, ticket: Ticket) -> None:
        """A task of ours asks for all who come in this turn of the loop."""
        loop = asyncio.get_running_loop()
        crowd = self.gathering.get(loop)
        if crowd is None or len(crowd) >= BATCH:
            crowd = self.gathering[loop] = []
            task = loop.create_task(self._ask_together(port, loop, crowd))
            self._tasks.add(task)
            task.add_done_callback(lambda done: self._answer(done, crowd))
        answered: asyncio.Future[None] = loop.create_future()
        ticket.verdict, ticket.error = "stale", None
        crowd.append((ticket, answered))
        await answered
        if ticket.error:
            raise ticket.error

    async def _ask_together(
        self, port: Port, loop: asyncio.AbstractEventLoop, crowd: _Crowd
    ) -> None:
        if not crowd:  # An eager task starts before anyone has joined.
            await asyncio.sleep(0)
        self._close(loop, crowd)
        await self._ask_for(port, [ticket for ticket, answered in crowd if not answered.done()])

    async def _ask_for(
        self, port: Port, tickets: list[Ticket], later: list[str] | None = None
    ) -> None:
        again = any(ticket.raced for ticket in tickets)
        try:
            await self._leases.exchange(port, tickets, again=again, later=later)
        except StoreUnavailableError as error:
            for ticket in tickets:  # Each call attaches its own record to its error.
                ticket.error = StoreUnavailableError(str(error), **error.__dict__)

    def _answer(self, task: "asyncio.Task[None]", crowd: _Crowd) -> None:
        self._tasks.discard(task)
        self._close(task.get_loop(), crowd)
        error = None if task.cancelled() else task.exception()
        for ticket, answered in crowd:
            if answered.done():
                self._leases.settle(ticket, VOID)
            elif error is not None:
                answered.set_exception(error)
            else:
                answered.set_result(None)

    def _close(self, loop: asyncio.AbstractEventLoop, crowd: _Crowd) -> None:
        if self.gathering.get(loop) is crowd:
            del self.gathering[loop]
