"""`@stack`, for functions, coroutines and generators; and `report_usage`."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping
from functools import update_wrapper, wraps
from types import AsyncGeneratorType, CoroutineType, MethodType
from typing import Any

from budgets.usage import Usage
from resilience.clients.formats.detect import read_any
from resilience.clients.function import FunctionRoute
from resilience.core.format import Reading
from resilience.core.port import ASYNCIO, BLOCKING, END, Port, drive
from resilience.core.scope import Scope, active_scope, current_scope, restore_scope
from resilience.engine.entry import enter
from resilience.engine.generators import FunctionStream
from resilience.engine.managers import ScopedManager, sends_on_entry
from resilience.engine.seen import was_charged
from resilience.engine.setup import Estimate, Setup

Start = Callable[[tuple[Any, ...], dict[str, Any], Port], Coroutine[Any, Any, Any]]


def decorate(
    function: Any, setup: Setup, model: str | None, estimate: Estimate, labels: Mapping[str, str]
) -> Any:
    if isinstance(function, classmethod | staticmethod):
        return type(function)(decorate(function.__func__, setup, model, estimate, labels))
    if model is None and isinstance(estimate, Usage) and estimate.cost is not None:
        model = "unknown" if "model" not in inspect.signature(function).parameters else None
    route, setups = FunctionRoute(function, model), (setup,)
    generates = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)

    def start(
        args: tuple[Any, ...], kwargs: dict[str, Any], port: Port
    ) -> Coroutine[Any, Any, Any]:
        call = route.call(args, kwargs, port)
        call.estimate, call.stream = estimate or route.reported_cost, generates
        return enter(call, setups, labels)

    def scoped(manager: Any) -> ScopedManager:
        around = current_scope()
        inside = around.replace(setups=(*around.setups, setup), labels={**around.labels, **labels})
        return ScopedManager(manager, inside.replace(estimate=estimate or around.estimate))

    if generates:
        return _GeneratorFunction(function, start)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    ):

        @wraps(function)
        async def asynchronous(*args: Any, **kwargs: Any) -> Any:
            result = await start(args, kwargs, ASYNCIO)
            return scoped(result) if sends_on_entry(type(result)) else result

        return asynchronous
    return _plain(function, start, scoped)


def _plain(
    function: Callable[..., Any], start: Start, scoped: Callable[[Any], Any]
) -> Callable[..., Any]:
    gives_coroutines = False

    @wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        # Some async functions show what they are only by what they return: the SDKs' `create` does.
        nonlocal gives_coroutines
        if gives_coroutines and asyncio._get_running_loop() is not None:
            return start(args, kwargs, ASYNCIO)
        result = drive(start(args, kwargs, BLOCKING))
        if type(result) is CoroutineType:
            gives_coroutines = True
            result.close()
            return start(args, kwargs, ASYNCIO)
        if type(result) is AsyncGeneratorType:
            return _async_items(current_scope(), lambda: start(args, kwargs, ASYNCIO))
        return scoped(result) if sends_on_entry(type(result)) else result

    return plain


class _GeneratorFunction:
    """Passes for a generator function, yet notes its caller's labels at the call.

    A web framework starts the generator only after the handler has left its `context` block.
    """

    __qualname__: str

    def __init__(self, function: Any, start: Start) -> None:
        update_wrapper(self, function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(self, name, getattr(function, name, None))
        self.__signature__ = inspect.signature(function)
        self._is_async = inspect.isasyncgenfunction(function)
        self._start = start

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        items, port = (_async_items, ASYNCIO) if self._is_async else (_items, BLOCKING)
        return items(current_scope(), lambda: self._start(args, kwargs, port))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__


async def _open(scope: Scope, start: Callable[[], Coroutine[Any, Any, Any]]) -> FunctionStream:
    # What surrounds the generator where it is first read counts too.
    now = current_scope()
    both = scope.replace(
        labels={**now.labels, **scope.labels},
        setups=tuple(dict.fromkeys(now.setups + scope.setups)),
        runs=tuple(dict.fromkeys(scope.runs + now.runs)),
        deadline=min(now.deadline, scope.deadline),
        parent=scope.parent or now.parent,
    )
    token = active_scope.set(both)
    try:
        stream: FunctionStream = await start()
        return stream
    finally:
        restore_scope(token)


def _items(scope: Scope, start: Callable[[], Coroutine[Any, Any, Any]]) -> Generator[Any, Any, Any]:
    return (yield from drive(_open(scope, start)))


async def _async_items(
    scope: Scope, start: Callable[[], Coroutine[Any, Any, Any]]
) -> AsyncGenerator[Any, Any]:
    async with await _open(scope, start) as stream:
        item = await stream.pull()
        while item is not END:
            try:
                sent = yield item
            except Exception as thrown:
                item = await stream.advance("athrow", thrown)
            else:
                item = await (stream.pull() if sent is None else stream.advance("asend", sent))


def report_usage(usage: Any, *, model: str | None = None) -> None:
    """Say what a request used, from inside a decorated function or a run that cannot see it.

    Give a `Usage`, or the provider's reply as an object, a dict, JSON or an HTTP response. `model`
    prices it, where neither the function nor the reply names one.
    """
    reading = Reading(usage.checked()) if isinstance(usage, Usage) else read_any(usage)
    reading.model = model or reading.model
    scope = current_scope()
    if not scope.setups:
        raise RuntimeError("report_usage() works inside a @stack function or a stack.run() block.")
    if was_charged(usage):
        return
    if scope.attempt is not None and not scope.attempt.ended:
        scope.attempt.reported.append(reading)
    else:
        route = FunctionRoute(lambda: report_usage(usage, model=model), None)
        drive(enter(route.call((), {}, BLOCKING)))
