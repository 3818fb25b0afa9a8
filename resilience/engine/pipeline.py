"""The layers and gates that a request meets: one stack's, or those of several that nest."""

from collections.abc import Awaitable
from typing import Any, Literal

from budgets.gate import Gate
from budgets.prices import Prices
from resilience.core.call import Call, Handler, Layer
from resilience.core.port import Port
from resilience.engine.attempt import Attempt
from resilience.engine.derived import distinct
from resilience.engine.function_attempt import FunctionAttempt
from resilience.engine.setup import Setup
from resilience.gates.admission import Admission
from resilience.middleware.retry import Retry
from resilience.middleware.timeout import Timeout

Setups = tuple[Setup, ...]
Layers = Setups | Literal["timeout and retry", "none"]
"""Which layers to use: all but those of some stacks, which are running already, or just these."""

_MAX_CACHED = 64


class Pipeline:
    """Nested stacks make one chain of layers and one admission, so nothing is counted twice."""

    def __init__(self, setups: Setups, layers: Layers) -> None:
        self.setups = setups
        innermost = setups[-1]
        self.clock = innermost.clock
        self.prices = innermost.prices
        if any(each.settings.prices for each in setups[:-1]):
            tables = (each.settings.prices or {} for each in setups)
            self.prices = Prices({name: p for table in tables for name, p in table.items()})
        given = [each.settings for each in reversed(setups)]
        self.estimate = next((each.estimate for each in given if each.estimate), None)
        self.allowance = next((s.allowance for s in given if s.allowance is not None), None)
        self.background = all(each.background for each in setups)

        places: dict[str, list[Setup]] = {}
        for setup in setups:
            places.setdefault(setup.namespace.place, []).append(setup)
        self.admissions = [
            Admission(group[0].session, _gates(group)) for group in reversed(places.values())
        ]
        # A record goes to every stack's sinks, and into one namespace's figures only once.
        with_history_first = sorted(setups, key=lambda each: each.telemetry.writer is None)
        counting = {each.namespace.name: each.telemetry for each in reversed(with_history_first)}
        self.telemetries = [(s.telemetry, s.telemetry in counting.values()) for s in setups]

        self.handle: Handler = self._attempt
        for layer in reversed(self._layers(layers)):
            self.handle = _link(layer, self.handle)

    async def finish_now(self, port: Port) -> None:
        """Do what the background would, where there may be no later time for it."""
        for setup in self.setups:
            await setup.session.deliver_or_keep(port)
            await port.offload(setup.telemetry.flush)

    def _layers(self, which: Layers) -> list[Layer]:
        if which == "none":
            return []
        listed = [(setup, *pair) for setup in self.setups for pair in setup.layers]
        if which == "timeout and retry":
            return [bound for _, given, bound in listed if isinstance(given, Timeout | Retry)]
        # A layer marked `per_request` acts on the request itself, not only the function around it.
        layers = [
            bound
            for setup, given, bound in listed
            if setup not in which or getattr(given, "per_request", False)
        ]
        if not any(isinstance(given, Retry) for _, given, _ in listed):
            layers.append(self.setups[-1].client_retries)
        return layers

    def _attempt(self, call: Call) -> Awaitable[Any]:
        return (FunctionAttempt if call.route.user_code else Attempt)(self, call).run()


def pipeline_for(setups: Setups, layers: Layers = ()) -> Pipeline:
    cache = setups[-1].pipelines
    pipeline = cache.get((setups, layers))
    if pipeline is None:
        if len(cache) >= _MAX_CACHED:
            cache.clear()
        pipeline = cache[setups, layers] = Pipeline(distinct(setups), layers)
    return pipeline


def _gates(setups: list[Setup]) -> list[Gate]:
    return [gate for setup in setups for gate in setup.gates]


def _link(layer: Layer, call_next: Handler) -> Handler:
    return lambda call: layer(call, call_next)
