"""An attempt's leases: one for each store that its stacks use."""

from typing import TYPE_CHECKING, Any

from budgets.prices import bare_name
from resilience.core.call import Call
from resilience.core.errors import UnknownPriceError
from resilience.engine.holds import Hold, find_provider, known_provider, unpriced
from resilience.gates.admission import Admission, PeriodChanged
from resilience.gates.breaker import Breaker
from resilience.store.tickets import VOID, Ticket

if TYPE_CHECKING:
    from resilience.engine.pipeline import Pipeline


class Permit:
    provider = "unknown"
    held = 0
    probe = degraded = False
    listening: tuple[Breaker, ...] = ()
    hold: Hold | None = None

    def __init__(self, pipeline: "Pipeline", call: Call) -> None:
        self._pipeline = pipeline
        self._call = self.outgoing = call
        self.lowered_cap = call.lowered_cap
        """The output cap that a budget put on the request, if it did."""
        self.tickets: list[tuple[Admission, Ticket]] = []

    async def get(self) -> None:
        """Pass every gate or raise, and make `outgoing` the request to send."""
        call, route, progress = self._call, self._call.route, self._call.progress
        self.provider = provider = known_provider(call) or await find_provider(call)
        now = call.clock.time()
        hold = self.size(provider, now)
        cap, first = hold.open_cap, self._first()
        # The function that makes this request lets go of its hold in the same script.
        nested = call.outer is not None and not call.outer.hand_over(call)
        for admission in self._pipeline.admissions:
            while True:
                then = now + admission.session.skew
                plan = admission.planner.cached(call, then)
                plan = plan or await admission.planner.plan(call, provider, then)
                if call.runs:
                    plan = call.runs[-1].extend(plan, admission.place, call.runs)
                if plan.needs_price and not hold.priced:
                    raise unpriced(call.model) if route.priced else _unpriceable(call)
                try:
                    ticket = await admission.admit(call, plan, hold.need(cap, first, nested))
                    break
                except PeriodChanged:
                    now = call.clock.time()
            self.tickets.append((admission, ticket))
            cap = ticket.grant
            if ticket.verdict[0] == "p":
                self.probe = True
            if ticket.standby is not None:
                self.degraded = True
            if plan.listening:
                self.listening += (*plan.listening,)
        if first:
            progress.admitted_models += (call.model,)
        self.held = hold.fixed + cap * hold.each_output
        request = call.request
        if cap < hold.open_cap and (capped := route.format.with_cap(request, cap, provider)):
            request, self.lowered_cap = capped, cap
        if call.stream:
            request = route.format.for_stream(request, route.provider)
        if request is not call.request:
            self.outgoing = call.replace(request=request)
        if self.listening:
            self.tell("before_call", route.send)

    def size(self, provider: str, now: float | None = None) -> Hold:
        call, route = self._call, self._call.route
        now = call.clock.time() if now is None else now
        rates = call.prices.rates(route.provider, call.model, now) if route.priced else None
        self.hold = Hold(call, provider, rates, self._pipeline.allowance)
        return self.hold

    def assume(self, model: str) -> None:
        """Take leases that no gate has granted, for spend that has happened already."""
        call = self._call.replace(model=model)
        for admission in self._pipeline.admissions:
            now = call.clock.time() + admission.session.skew
            plan = admission.planner.for_charging(call, self.provider, now)
            if call.runs:
                plan = call.runs[-1].extend(plan, admission.place, call.runs)
            need = f"0 0 {self._first()} 0 0 0 0 0 0 1 0 ".replace(" ", "\0")
            self.tickets.append((admission, admission.session.adopt(plan.text(call.labels), need)))

    def _first(self) -> int:
        admitted = self._call.progress.admitted_models
        return int(self._call.model not in admitted) if admitted else 2

    def settle(self, result: str) -> None:
        for admission, ticket in self.tickets:
            admission.settle(ticket, result)

    def give_back(self) -> None:
        """Undo the admission: nothing was sent under it."""
        tickets, self.tickets = self.tickets, []
        for admission, ticket in tickets:
            admission.settle(ticket, VOID)

    async def deliver(self) -> None:
        for admission in self._pipeline.admissions:
            await admission.session.deliver(self._call.port)

    def tell(self, method: str, *args: Any) -> None:
        state = "half-open" if self.probe else "closed"
        for breaker in self.listening:
            breaker.tell(method, bare_name(self._call.model), state, *args)


def _unpriceable(call: Call) -> UnknownPriceError:
    return UnknownPriceError(
        f"This request to {call.model!r} costs money by a measure that has no known price, so a "
        "hard USD budget cannot admit it. State what it costs with estimate=Usage(cost=...)."
    )
