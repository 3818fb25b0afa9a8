"""The most that an attempt can cost, which it holds before it is sent."""

from functools import partial
from math import inf

from budgets.money import NANO, to_attos
from budgets.prices import FREE, Prices, Rates, provider_of
from budgets.usage import Usage
from resilience.core.call import Call
from resilience.core.errors import UnknownPriceError

UNKNOWN_MAX_OUTPUT = 32_000
LEAST_OUTPUT = 1024
"""The lowest output cap that a budget gives a request which has none."""
LIKELY_OUTPUT = 256
"""What a request with no cap reserves of a rate limit."""
ALLOWANCE = 128_000
"""Input tokens held for what a request does not determine."""
FUNCTION_ALLOWANCE, FUNCTION_LEAST_OUTPUT = 8_000, 4096
"""The same for a function that we cannot see into, and whose output we cannot cap."""

_known_models: dict[tuple[str, str], str] = {}


def known_provider(call: Call) -> str | None:
    return _known_models.get((call.route.provider, call.model))


async def find_provider(call: Call) -> str:
    """Who serves a model. The first look-up loads the price lists, so it is kept off the loop."""
    provider = await call.port.offload(
        partial(_look_up, call.prices, call.route.provider, call.model)
    )
    if len(_known_models) >= 4096:
        _known_models.clear()
    _known_models[call.route.provider, call.model] = provider
    return provider


def _look_up(prices: Prices, provider: str, model: str) -> str:
    prices.warm()
    return provider or provider_of(model) or "unknown"


def unpriced(model: str) -> UnknownPriceError:
    return UnknownPriceError(
        f"{model!r} has no known price, so a hard USD budget cannot admit it. Give the stack "
        f"prices={{{model!r}: Price(input=..., output=...)}} in USD per million tokens, or name a "
        f"model that costs the same, as in prices={{{model!r}: 'openai/gpt-4o'}}."
    )


def nanos(attos: int) -> int:
    """Rounded up, so that no cost becomes zero."""
    return -(-attos // NANO)


class Hold:
    """A fixed part and, for a request with no output cap, an output that admission decides."""

    open_cap = 0
    """The most output for each choice that admission may grant; 0 if the output is fixed."""
    each_output = 0
    least = LEAST_OUTPUT
    choices = 1
    most_output: float = inf
    estimate: Usage | None = None
    """The user's own, which replaces ours."""

    def __init__(
        self, call: Call, provider: str, rates: Rates | None, allowance: int | None
    ) -> None:
        self.priced = rates is not None
        estimate = call.estimate(call) if callable(call.estimate) else call.estimate
        if estimate is not None:
            self._from_estimate(estimate, rates, checked=estimate is call.estimate)
            return
        route = call.route
        demand = route.format.demand(call.request, route.provider or provider, call.model)
        most, cap = demand.most, demand.cap
        if demand.open_ended:
            usual = FUNCTION_ALLOWANCE if route.user_code else ALLOWANCE
            most.input_tokens += usual if allowance is None else allowance
        elif cap != 0 and rates and rates.context_window:  # An embedding batch may be longer.
            window = rates.context_window * demand.choices
            most.input_tokens = window if window < most.input_tokens else most.input_tokens
        input_cost, each = (rates or FREE).ceiling(most)
        likely = demand.likely_input
        self.likely_input = likely if likely < most.input_tokens else most.input_tokens
        self.guess = input_cost * self.likely_input // (most.input_tokens or 1)
        self.choices = choices = demand.choices
        if cap is None:
            self.open_cap = call.prices.max_output(route.provider, call.model) or UNKNOWN_MAX_OUTPUT
            self.each_output = each * choices
            self.fixed, self.tokens = input_cost, most.input_tokens
            self.likely_output = LIKELY_OUTPUT * choices
            if route.user_code and route.format.with_cap(call.request, 1, provider) is None:
                self.least = FUNCTION_LEAST_OUTPUT
        else:
            self.most_output = self.likely_output = cap * choices
            self.fixed = input_cost + each * self.likely_output
            self.tokens = most.input_tokens + self.likely_output

    def _from_estimate(self, estimate: Usage, rates: Rates | None, checked: bool) -> None:
        if not checked:
            if not isinstance(estimate, Usage):
                raise TypeError(f"estimate must give a Usage, not {type(estimate).__name__}.")
            estimate.checked()
        self.estimate = estimate
        self.priced = self.priced or estimate.cost is not None
        input_cost, output_cost = (rates or FREE).cost(estimate)
        self.fixed = input_cost + output_cost if estimate.cost is None else to_attos(estimate.cost)
        self.guess = input_cost
        self.tokens = estimate.total_tokens
        self.likely_input = estimate.input_tokens
        self.most_output = self.likely_output = estimate.output_tokens

    def need(self, cap: int, first: int, nested: bool) -> str:
        """As `leases.lua` reads it. `first` is 2 for a call's first attempt, 1 for a model's."""
        return (
            f"{nanos(self.fixed)}\0{self.tokens}\0{first}\0{self.likely_input}\0"
            f"{self.likely_output}\0{self.guess // NANO + 1}\0{cap}\0{self.least}\0"
            f"{nanos(self.each_output)}\0{self.choices}\0{'1' if nested else '0'}\0"
        )

    def likely_usage(self, seen: Usage | None, output_tokens: int) -> Usage:
        """An estimate from the prompt and the output seen, for an attempt with no final count."""
        usage = (
            Usage(self.likely_input) if seen is None or not seen.input_tokens else seen + Usage()
        )
        usage.output_tokens = max(usage.output_tokens, int(min(output_tokens, self.most_output)))
        return usage
