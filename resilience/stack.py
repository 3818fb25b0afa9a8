"""`Stack`: puts the parts together, and offers the ways in."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from decimal import Decimal
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Never, Self, TypeVar, overload

from budgets.money import Amount
from budgets.options import Duration, OptionError, seconds, suggest
from budgets.price import Price
from budgets.prices import Description
from budgets.threads import in_thread
from budgets.tracker import BudgetTracker
from budgets.usage import Usage
from resilience.clients import litellm, registry
from resilience.clients.formats.openai_chat import CHAT
from resilience.clients.litellm_access import route_for, split_access
from resilience.clients.litellm_route import LitellmRoute
from resilience.config.checks import Check, diagnose
from resilience.core.call import Call, Layer
from resilience.core.clock import Clock
from resilience.core.events import Event
from resilience.core.port import ASYNCIO, BLOCKING, drive
from resilience.core.scope import checked_labels, merged_labels
from resilience.decorator import decorate
from resilience.engine.derived import DerivedSetup
from resilience.engine.quotes import quote
from resilience.engine.runs import Run
from resilience.engine.setup import Estimate, Settings, Setup
from resilience.gates.audit import Change, changes
from resilience.gates.breakers import Breakers
from resilience.gates.limits import Limits
from resilience.telemetry.alerts import Outcome
from resilience.telemetry.own_events import EventBlock

if TYPE_CHECKING:
    from resilience.history.calls import Calls

F = TypeVar("F", bound=Callable[..., Any])
Client = TypeVar("Client")


class Stack:
    """Layers and gates around LLM calls. The first listed is outermost.

    Building one connects to nothing, so it can be done at import, before a server forks.
    """

    def __init__(
        self,
        *layers: Layer | object,
        store: Any = None,
        namespace: str | None = None,
        prices: Mapping[str, Price | str] | None = None,
        estimate: Estimate = None,
        allowance: int | None = None,
        history: Any = None,
        sinks: Sequence[Any] = (),
        alerts: Sequence[Any] = (),
        store_timeout: Duration = 0.25,
        lease: Duration = 30,
        background: bool | None = None,
        max_label_values: int = 100,
        clock: Clock | None = None,
        agent_defaults: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            known = [each for each in Settings.__annotations__ if each != "layers"]
            raise OptionError(f"Stack has no option {name!r}. {suggest(name, known)}")
        self._setup = Setup(
            Settings(
                layers=layers,
                store=store,
                namespace=namespace,
                prices=prices,
                estimate=_checked_estimate(estimate),
                allowance=None if allowance is None else _count(allowance, "allowance", 0),
                history=history,
                sinks=_listed(sinks, "sinks"),
                alerts=_listed(alerts, "alerts"),
                store_timeout=seconds(store_timeout, "store_timeout"),
                lease=seconds(lease, "lease"),
                background=background,
                max_label_values=_count(max_label_values, "max_label_values", 1),
                clock=clock or Clock(),
                agent_defaults=_mapping(agent_defaults, "agent_defaults"),
            )
        )

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str] | None = None, *layers: Layer | object, **options: Any
    ) -> Self:
        """The stack in a TOML or YAML file: by default, the one that RESILIENCE_CONFIG names.

        Layers given here join the file's, and options given here replace the file's.
        """
        from resilience.config.reader import read_config

        config = read_config(path)
        options |= {name: config[name] for name in config if name not in (*options, "layers")}
        ordered = config.layers(layers)
        return config.checked("", lambda: cls(*ordered, **options))

    def wrap(self, client: Client, /, **labels: object) -> Client:
        """A client of the same type whose model requests go through this stack."""
        wrapped: Client = registry.wrap(client, (self._setup,), _labels(labels))
        return wrapped

    @overload
    def __call__(self, function: F, /) -> F: ...

    @overload
    def __call__(
        self, /, *, model: str | None = None, estimate: Estimate = None, **labels: object
    ) -> Callable[[F], F]: ...

    def __call__(
        self,
        function: Any = None,
        /,
        *,
        model: str | None = None,
        estimate: Estimate = None,
        **labels: object,
    ) -> Any:
        """Decorate a function, as `@stack` or `@stack(model=..., estimate=..., **labels)`."""
        if not isinstance(model, str | None):
            raise OptionError(f"model must be a model's name, not {type(model).__name__}.")
        options = (model, _checked_estimate(estimate), _labels(labels))

        def decorator(function: Any) -> Any:
            if isinstance(function, type) or not (
                callable(function) or hasattr(function, "__func__")
            ):
                raise TypeError(
                    f"@stack decorates functions, and was given a {type(function).__name__}. Use "
                    "stack.wrap(client) for a client, and @stack(model=...) to name a model."
                )
            registry.install_hooks(self._setup.targets)
            return decorate(function, self._setup, *options)

        return decorator if function is None else decorator(function)

    def run(
        self,
        name: str,
        *,
        max_cost: Amount | None = None,
        timeout: Duration | None = None,
        id: object = None,
    ) -> Run:
        """A ceiling and a deadline for all the calls in a `with` or `async with` block."""
        registry.install_hooks(self._setup.targets)
        return Run(self._setup, name, max_cost, timeout, id)

    @property
    def layers(self) -> Sequence[Any]:
        return self._setup.settings.layers

    def with_layers(self, *layers: Layer | object) -> Self:
        """A stack with these layers, and this one's budgets, rate limits, store and all else.

        Inside a run or a decorated function of this stack, it stands in for this stack.
        """
        derived = copy(self)
        derived._setup = DerivedSetup(self._setup, layers)
        return derived

    def quote(self, model: str, messages: Sequence[Any], **kwargs: Any) -> Decimal | None:
        """The most that one such `completion` request could cost, or None if it has no price."""
        request, access = split_access({**kwargs, "model": model, "messages": messages})
        route = route_for(LitellmRoute, CHAT, model, access, 0)
        return quote(self._setup, Call(route, model, request, BLOCKING))

    def completion(self, model: str, messages: Sequence[Any], **kwargs: Any) -> Any:
        """`litellm.completion`, through this stack."""
        return drive(litellm.completion((self._setup,), BLOCKING, model, messages, kwargs))

    async def acompletion(self, model: str, messages: Sequence[Any], **kwargs: Any) -> Any:
        return await litellm.completion((self._setup,), ASYNCIO, model, messages, kwargs)

    def embedding(self, model: str, input: Any, **kwargs: Any) -> Any:
        """`litellm.embedding`, through this stack."""
        return drive(litellm.embedding((self._setup,), BLOCKING, model, input, kwargs))

    async def aembedding(self, model: str, input: Any, **kwargs: Any) -> Any:
        return await litellm.embedding((self._setup,), ASYNCIO, model, input, kwargs)

    @property
    def budgets(self) -> BudgetTracker:
        return self._setup.budgets

    @property
    def breakers(self) -> Breakers:
        return self._setup.breakers

    @property
    def history(self) -> "Calls":
        """Queries and reports over stored calls. Its first use loads SQLAlchemy."""
        from resilience.history.calls import Calls

        return Calls(self, self._setup.telemetry)

    @property
    def limits(self) -> Limits:
        return Limits(self._setup.steering)

    @property
    def agent_defaults(self) -> Mapping[str, Any]:
        return self._setup.settings.agent_defaults

    def audit(self, most: int = 100) -> list[Change]:
        """The latest changes that were made by hand, newest first."""
        return changes(self._setup.namespace, _count(most, "most", 1))

    def doctor(self, *models: str) -> list[Check]:
        """Check the store, and the prices of these models, the fallbacks and those in use."""
        return list(diagnose(self._setup, models))

    def test_alerts(self) -> list[Outcome]:
        """Send a test alert to each destination, now."""
        return alerts.test() if (alerts := self._setup.telemetry.alerts) else []

    def price(self, model: str) -> Description | None:
        """A model's rates and their source, or None if it has no price."""
        return self._setup.prices.describe(model, self._setup.clock.time())

    aaudit = in_thread(audit)
    adoctor = in_thread(doctor)
    atest_alerts = in_thread(test_alerts)
    aprice = in_thread(price)

    def emit(self, kind: str, name: str = "", /, **data: Any) -> Event:
        """Add an event to the stream, stamped with the labels and the run around the caller."""
        return self._setup.telemetry.emit(kind, name, data)

    def span(self, kind: str, name: str = "", /, **data: Any) -> EventBlock:
        """An event that lasts for a `with` or `async with` block, such as a tool's execution."""
        return self._setup.telemetry.span(kind, name, data)

    def flush(self) -> None:
        """Finish what waits in the background: settlements, sinks, history and alerts."""
        self._setup.flush()

    async def aflush(self) -> None:
        await asyncio.to_thread(self.flush)

    def close(self) -> None:
        """Flush, then release threads and connections. A later call takes them up again."""
        self._setup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        setup = self._setup
        layers = [getattr(each, "__name__", type(each).__name__) for each in setup.settings.layers]
        return f"<Stack {' > '.join(layers)} on {setup.namespace.place}>"


def _labels(given: Mapping[str, object]) -> Mapping[str, str]:
    return merged_labels({}, checked_labels(given))


def _checked_estimate(estimate: object) -> Estimate:
    if isinstance(estimate, Usage):
        return estimate.checked()
    if estimate is None or callable(estimate):
        return estimate
    raise OptionError(
        "estimate must be a Usage, such as Usage(input_tokens=2000, output_tokens=500), or a "
        f"function of the call that gives one, not {type(estimate).__name__}."
    )


def _count(value: object, name: str, least: int) -> int:
    if type(value) is not int or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return value


def _mapping(table: object, name: str) -> Mapping[str, Any]:
    if not isinstance(table, Mapping | None):
        raise OptionError(f"{name} must be a mapping, not {type(table).__name__}.")
    return MappingProxyType(dict(table or {}))


def _listed(items: object, name: str) -> tuple[Any, ...]:
    if not isinstance(items, list | tuple | None):
        raise OptionError(f"{name} must be a list, as in {name}=[...].")
    return tuple(items or ())
