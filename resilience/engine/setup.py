"""The working parts of one stack."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from budgets.budget import Budget
from budgets.gate import Gate
from budgets.prices import Prices
from budgets.tracker import BudgetTracker
from budgets.usage import Usage
from resilience.core.call import Call, Layer
from resilience.core.clock import Clock
from resilience.core.errors import StoreUnavailableError
from resilience.core.events import Notice
from resilience.core.process import serverless_host
from resilience.core.stream import stop_sweeping
from resilience.engine import exits
from resilience.engine.holds import unpriced
from resilience.engine.seen import note_charged
from resilience.gates.breaker import Breaker
from resilience.gates.breakers import Breakers
from resilience.gates.plan import ADMISSION
from resilience.history.capture import Capture
from resilience.history.options import resolve
from resilience.middleware.fallback import Fallback
from resilience.middleware.retry import Retry
from resilience.middleware.timeout import Timeout
from resilience.store.namespace import Namespace
from resilience.store.session import Session
from resilience.store.steering import Steering
from resilience.store.urls import open_store
from resilience.telemetry.hub import Telemetry

if TYPE_CHECKING:
    from resilience.engine.pipeline import Pipeline

log = logging.getLogger("resilience")

Estimate = Usage | Callable[[Call], Usage | None] | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """What a `Stack` was given, checked."""

    layers: Sequence[Any]
    store: Any
    namespace: str | None
    prices: Mapping[str, Any] | None
    estimate: Estimate
    allowance: int | None
    history: Any
    sinks: Sequence[Any]
    alerts: Sequence[Any]
    store_timeout: float
    lease: float
    background: bool | None
    max_label_values: int
    clock: Clock
    agent_defaults: Mapping[str, Any]


class Setup:
    """Clients and decorated functions hold this, so `build` can change the stack under them."""

    def __init__(self, settings: Settings) -> None:
        self.steering = Steering(lambda: self.session)
        self.pipelines: dict[Any, Pipeline] = {}
        self.base = self
        self.derived: weakref.WeakSet[Setup] = weakref.WeakSet()
        self.build(settings)

    def take_layers(self, settings: Settings) -> None:
        _check_layers(settings.layers)
        self.settings = settings
        self.clock = settings.clock
        self.prices = Prices(settings.prices)
        self.gates = [each for each in settings.layers if isinstance(each, Gate)]
        fallbacks = [each for each in settings.layers if isinstance(each, Fallback)]
        self.targets = [target for fallback in fallbacks for target in fallback.targets]
        self._check_fallback_prices()

    def build(self, settings: Settings) -> None:
        self.take_layers(settings)
        name = settings.namespace
        name = (os.environ.get("RESILIENCE_NAMESPACE") or "default") if name is None else name
        store = open_store(settings.store, settings.store_timeout)
        self.namespace = Namespace(store, name, self.clock, self._notify)
        declarations = [each for gate in self.gates for each in gate.declarations()]
        self.session = Session(self.namespace, ADMISSION, settings.lease, declarations)
        host = serverless_host()
        self.background = not host if settings.background is None else settings.background
        budgets = [gate for gate in self.gates if isinstance(gate, Budget)]
        if host and budgets and not store.is_remote:
            raise ValueError(
                f"On {host} each instance has a disk of its own, which does not last, so a Budget "
                "needs a shared store. Give the stack store='redis://...', or set RESILIENCE_STORE."
            )
        self.budgets = BudgetTracker(self.steering, budgets)
        self.breakers = Breakers(self.steering)
        self.telemetry = Telemetry(
            self.namespace,
            budgets=self.budgets,
            breakers=self.breakers,
            sinks=settings.sinks,
            alerts=settings.alerts,
            history=settings.history,
            max_label_values=settings.max_label_values,
        )
        self.bind_layers()
        for derived in list(self.derived):
            derived.build(settings)

    def bind_layers(self) -> None:
        self.layers: list[tuple[Any, Layer]] = [
            (each, self._bound(each)) for each in self.settings.layers if not isinstance(each, Gate)
        ]
        if (history := resolve(self.settings.history)) is not None:
            capture = Capture(history[1])
            self.layers.insert(0, (capture, capture.layer))
        self.client_retries = Retry().bind(follow_client=True)
        exits.flush_at_exit(self)
        for setup in list(exits.setups):
            setup.pipelines.clear()

    def flush(self) -> None:
        try:
            self.session.flush()
        except StoreUnavailableError as error:
            log.warning("Spend is waiting for the store. %s", error)
        self.telemetry.finish()

    def close(self) -> None:
        self.flush()
        self.telemetry.close()
        self.session.close()
        stop_sweeping()

    def _bound(self, layer: Any) -> Layer:
        bound: Layer
        if isinstance(layer, Timeout | Fallback | Retry):
            bound = layer.bind()
        elif hasattr(layer, "for_namespace"):  # a layer that keeps state in the store
            bound = layer.for_namespace(self.namespace, note_charged)
        else:
            bound = layer if iscoroutinefunction(layer) else layer.__call__
        return bound

    def _notify(self, notice: Notice) -> None:
        gates = {id(gate): gate for setup in (self, *self.derived) for gate in setup.gates}
        for gate in gates.values():
            if isinstance(gate, Breaker):
                gate.notice(notice)
        self.telemetry.notice(notice)

    def _check_fallback_prices(self) -> None:
        budgets = [gate for gate in self.gates if isinstance(gate, Budget)]
        if not any(
            each.hard and each.unit == "usd" and "model" not in each.only for each in budgets
        ):
            return
        # A target with its own client is priced by who serves it, which is known when it is used.
        for target in self.targets:
            if target.client is None and not self.prices.rates("", target.model, self.clock.time()):
                raise unpriced(target.model)


def _check_layers(layers: Sequence[Any]) -> None:
    for layer in layers:
        if isinstance(layer, type):
            raise TypeError(f"A stack takes layers, not classes: write {layer.__name__}(...).")
        is_async = iscoroutinefunction(layer) or iscoroutinefunction(type(layer).__call__)
        if not (
            is_async
            or isinstance(layer, Gate | Timeout | Fallback | Retry)
            or hasattr(layer, "for_namespace")
        ):
            raise TypeError(
                f"A {type(layer).__name__} is not a layer. Give Stack ours, such as Retry(), or "
                "your own `async def layer(call, call_next)`, each as an argument of its own."
            )
    for index, gate in enumerate(layers):
        inner = [each for each in layers[index:] if isinstance(each, Retry | Fallback)]
        if inner and isinstance(gate, Gate):
            ordered = sorted(layers, key=lambda each: isinstance(each, Gate))
            names = (getattr(each, "__name__", f"{type(each).__name__}(...)") for each in ordered)
            raise ValueError(
                f"{type(gate).__name__} is listed before {type(inner[0]).__name__}, but it applies "
                f"to every attempt. The first listed is outermost: Stack({', '.join(names)})."
            )
