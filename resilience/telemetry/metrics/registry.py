"""Puts the metrics on prometheus-client's default registry, and makes registries and apps."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client import REGISTRY, CollectorRegistry, Metric, make_asgi_app, make_wsgi_app
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from resilience.telemetry.metrics.fleet import Fleet, empty_gauges
from resilience.telemetry.metrics.instruments import ALL, lock, shared_folder
from resilience.telemetry.metrics.tally import publish_all

if TYPE_CHECKING:
    from resilience.stack import Stack
    from resilience.telemetry.hub import Telemetry

_OTHER_WORKERS_LAG = 0.12
"""Seconds, a little over two ticks, in which other workers publish the calls they have finished."""

_hubs: "weakref.WeakKeyDictionary[Telemetry, None]" = weakref.WeakKeyDictionary()
"""Oldest first."""


def watch(hub: "Telemetry") -> None:
    """Have scrapes cover a stack, for as long as it lives."""
    with lock:
        _hubs[hub] = None


def _all_hubs() -> "list[Telemetry]":
    with lock:
        return list(_hubs)


def _open_hubs() -> "list[Telemetry]":
    return [hub for hub in _all_hubs() if not hub.closed]


def _catch_up() -> None:
    for hub in _all_hubs():
        hub.drain()
    publish_all()


class _Source(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]], names: Iterable[Metric]) -> None:
        self._collect, self._names = collect, list(names)

    def describe(self) -> list[Metric]:
        return self._names

    def collect(self) -> Iterable[Metric]:
        return self._collect()


def _counts() -> list[Metric]:
    _catch_up()
    with lock:
        families = [family for instrument in ALL for family in instrument.collect()]
    for family in families:
        family.samples = [each for each in family.samples if not each.name.endswith("_created")]
    return families


def _gauges(top: int, hubs: "Callable[[], list[Telemetry]]" = _open_hubs) -> _Source:
    fleet = Fleet(top)
    return _Source(lambda: fleet.gauges(hubs()), empty_gauges().values())


def _registry(*sources: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    for source in sources:
        registry.register(source)
    return registry


def _all_workers(folder: str) -> _Source:
    files = MultiProcessCollector(None, folder)  # type: ignore[no-untyped-call]

    def collect() -> Iterable[Metric]:
        time.sleep(_OTHER_WORKERS_LAG)
        _catch_up()
        return files.collect()  # type: ignore[no-untyped-call,no-any-return]

    return _Source(collect, ())


def _rest_of_default_registry() -> Iterator[Metric]:
    return (each for each in REGISTRY.collect() if each.name not in _GAUGE_NAMES)


def metrics_registry(*, top: int = 0) -> CollectorRegistry:
    """All of this service's metrics: every worker's in multiprocess mode, else this process's.

    `top` adds the gauges of that many of the biggest spenders of each budget with `per=`.
    """
    gauges = _gauges(top)
    if (folder := shared_folder()) is not None:
        return _registry(_all_workers(folder), gauges)
    return _registry(_Source(_rest_of_default_registry, ()), gauges) if top else REGISTRY


def fleet_registry(stack: "Stack", *, top: int = 0) -> CollectorRegistry:
    """Only the gauges that are read from this stack's store."""
    return _registry(_gauges(top, lambda: [stack._setup.telemetry]))


def metrics_wsgi_app(*, top: int = 0) -> Callable[..., Any]:
    """A WSGI app that serves `metrics_registry()`."""
    return make_wsgi_app(metrics_registry(top=top))


def metrics_asgi_app(*, top: int = 0) -> Callable[..., Awaitable[None]]:
    """An ASGI app that serves `metrics_registry()`, and reads the store off the event loop."""
    return _AsgiApp(metrics_registry(top=top))


class _AsgiApp:
    """Not a function, which Starlette's `add_route` would take for a request handler."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            families = await asyncio.to_thread(lambda: list(self._registry.collect()))
            collected = _registry(_Source(lambda: families, families))
            await make_asgi_app(collected)(scope, receive, send)


_GAUGE_NAMES = {family.name for family in empty_gauges().values()}
REGISTRY.register(_Source(_counts, (family for each in ALL for family in each.describe())))
REGISTRY.register(_gauges(0))
