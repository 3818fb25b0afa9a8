"""Gets an attempt past the gates of one store, waiting where that is worth it."""

from collections.abc import Sequence
from math import inf
from time import monotonic

from budgets.gate import Gate, Line
from resilience.core.call import Call
from resilience.gates.plan import Plan, Planner
from resilience.gates.queues import Turn, queues
from resilience.gates.refusals import Refusal, explain, parse_refusal
from resilience.store.session import Session
from resilience.store.tickets import Ticket

HOLD_PATIENCE = 5.0
"""Seconds that a call waits for other calls' holds, counted again whenever its queue moves."""
PAUSE_PATIENCE = 30.0
"""Seconds of a Retry-After, given to another call, that a call sits out."""
PAUSE_PATIENCE_WITH_FALLBACK = 8.0

_FIRST_POLL, _LONGEST_POLL = 0.01, 0.25


class PeriodChanged(Exception):
    """The plan is for another period than the store's clock is in."""


class Admission:
    """The gates that share one namespace of one store, and so one script."""

    def __init__(self, session: Session, gates: Sequence[Gate]) -> None:
        self.session = session
        self.place = session.namespace.place
        self.planner = Planner(gates)

    async def admit(self, call: Call, plan: Plan, need: str) -> Ticket:
        text = plan.text(call.labels)
        ticket = None
        if not queues.by_counter or queues.first_in_use(self.place, text) is None:
            ticket = await self.session.admit(call.port, text, need, plan.strict)
            if ticket.admitted:
                return ticket
        return await _Waiting(self, call, plan, text).admit(need, ticket)

    def settle(self, ticket: Ticket, result: str) -> None:
        self.session.settle(ticket, result)
        if queues.by_counter:
            queues.nudge(self.place, ticket.plan)


class _Waiting:
    """One attempt that did not pass at once."""

    def __init__(self, admission: Admission, call: Call, plan: Plan, text: str) -> None:
        self._session, self._place = admission.session, admission.place
        self._call, self._plan, self._text = call, plan, text
        self._began, self._clock_began = monotonic(), call.clock.monotonic()
        self._turn: Turn | None = None
        self._poll = _FIRST_POLL

    async def admit(self, need: str, ticket: Ticket | None) -> Ticket:
        call = self._call
        try:
            if (
                ticket is None
                and (line := queues.first_in_use(self._place, self._text)) is not None
            ):
                await self._queue_at(line)
            while ticket is None or not ticket.admitted:
                if ticket is not None:
                    await self._wait_out(parse_refusal(ticket.verdict))
                ticket = await self._session.admit(call.port, self._text, need, self._plan.strict)
            return ticket
        finally:
            if self._turn is not None:
                if self._turn.line.startswith("r"):
                    call.progress.queued += call.clock.monotonic() - self._clock_began
                self._turn.leave(admitted=ticket is not None and ticket.admitted)

    async def _wait_out(self, refusal: Refusal) -> None:
        """Return when it is worth asking again, or raise the refusal."""
        call, session = self._call, self._session
        if refusal.reason == "period":
            session.skew = refusal.figures[0] / 1000 - call.clock.time() + 0.001
            raise PeriodChanged
        left = self._time_left(self._plan.lines[refusal.line])
        if left <= 0 or (refusal.wait > left and not refusal.sooner):
            now = call.clock.time() + session.skew
            raise explain(refusal, self._plan, call.labels, session.namespace.name, now)
        if await self._queue_at(refusal.line):
            return
        assert self._turn is not None
        if refusal.sooner or not call.clock.virtual:
            # Other processes' settlements, and an operator's changes, ring no bell here.
            longest = self._poll if refusal.sooner else 1.0
            self._poll = min(self._poll * 2, _LONGEST_POLL)
            await self._turn.wait(call.port, min(refusal.wait, left, longest))
        else:
            await call.port.sleep(call.clock, refusal.wait)

    async def _queue_at(self, index: int) -> bool:
        """Stand in line until first or out of time. True if that took any waiting."""
        line = self._text.split("\n")[index]
        if self._turn is None or self._turn.line != line:
            if self._turn is not None:
                self._turn.leave(admitted=False)
            self._turn = Turn(self._place, line)
        waited = False
        while not self._turn.is_first and (left := self._time_left(self._plan.lines[index])) > 0:
            waited = True
            await self._turn.wait(self._call.port, left)
        return waited

    def _time_left(self, line: Line) -> float:
        call = self._call
        # A test clock stands still while other calls take real time.
        really_waited = monotonic() - self._began
        waited = max(really_waited, call.clock.monotonic() - self._clock_began)
        if line.kind == "r":
            patience = line.gate.max_wait
        elif line.kind == "b":
            moved_at = self._turn.queue.moved_at if self._turn else -inf
            patience, waited = HOLD_PATIENCE, min(really_waited, monotonic() - moved_at)
        else:
            patience = PAUSE_PATIENCE_WITH_FALLBACK if call.has_fallback else PAUSE_PATIENCE
        return float(min(patience - waited, call.time_left()))
