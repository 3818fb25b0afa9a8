"""`stack.quote`: the most that a request could cost."""

from decimal import Decimal

from budgets.money import from_attos
from resilience.core.call import Call
from resilience.core.port import drive
from resilience.core.scope import current_scope
from resilience.engine.holds import Hold, find_provider
from resilience.engine.pipeline import pipeline_for
from resilience.engine.setup import Setup


def quote(setup: Setup, call: Call) -> Decimal | None:
    """What one attempt would hold where no budget lowers its output cap. None if unpriced."""
    scope = current_scope()
    pipeline = pipeline_for((*scope.setups, setup))
    call.labels, call.clock, call.prices = scope.labels, pipeline.clock, pipeline.prices
    call.estimate = scope.estimate or pipeline.estimate
    rates = call.prices.rates(call.route.provider, call.model, call.clock.time())
    hold = Hold(call, drive(find_provider(call)), rates, pipeline.allowance)
    return from_attos(hold.fixed + hold.open_cap * hold.each_output) if hold.priced else None
