"""Lets a user add a client library that we do not know."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import Any

import wrapt

from budgets.usage import Usage
from resilience.clients.adapter import Adapter, Binding, binding_of, borrowed, is_seen, run
from resilience.clients.formats.detect import AnyReader, Arguments
from resilience.clients.function import FunctionRoute
from resilience.clients.registry import add_adapter
from resilience.clients.rejections import rejection
from resilience.core.call import Call
from resilience.core.failure import Failure
from resilience.core.format import Reading, Request, StreamReader
from resilience.core.port import ASYNCIO, BLOCKING

UsageOf = Callable[[Any], Usage | None]
StatusOf = Callable[[Exception], int | None]


def register_client(
    kind: type,
    /,
    *methods: str,
    provider: str = "",
    usage: UsageOf | None = None,
    status: StatusOf | None = None,
) -> None:
    """Let `stack.wrap` take instances of a class, and `@stack` see their requests.

    Each of `methods` makes one request. Its model, prompt and cap are read from its arguments by
    name. `usage` reads a reply or a stream's chunk, and `status` gives an error's HTTP status; they
    are needed only where the library's shapes are unlike any known provider's.
    """
    if not isinstance(kind, type) or not methods:
        raise TypeError('Give a class and its methods, as in register_client(Acme, "generate").')
    for name in methods:
        method = inspect.getattr_static(kind, name, None)
        if not inspect.isfunction(method):
            raise TypeError(f"{kind.__name__} has no method {name!r}.")
    for name in methods:
        method = inspect.getattr_static(kind, name)
        if isinstance(getattr(method, "_self_wrapper", None), _Hook):  # registered before
            method = method.__wrapped__
        route = _MethodRoute(method, kind, provider, usage, status)
        setattr(kind, name, wrapt.FunctionWrapper(method, _Hook(route, method)))
    add_adapter(_CustomAdapter(kind))


class _CustomAdapter(Adapter):
    def __init__(self, kind: type) -> None:
        self.module, self._kind = kind.__module__, kind

    def accepts(self, client: object) -> bool:
        return isinstance(client, self._kind)

    def install(self) -> None:
        """Its class was hooked when it was registered."""

    def wrap(self, client: Any, binding: Binding) -> Any:
        return borrowed(client, binding)


class _Hook:
    def __init__(self, route: "_MethodRoute", method: Callable[..., Any]) -> None:
        self._route = route
        self._yields = inspect.isasyncgenfunction(method)
        self._port = ASYNCIO if self._yields or inspect.iscoroutinefunction(method) else BLOCKING

    def __call__(self, method: Any, client: Any, args: Any, kwargs: Any) -> Any:
        binding = binding_of(client)
        if not is_seen(binding):
            return method(*args, **kwargs)
        call = self._route.call((client, *args), kwargs, self._port)
        call.request = call.given = {k: v for k, v in call.request.items() if v is not client}
        call.model = call.model or str(getattr(client, "model", None) or type(client).__name__)
        return _chunks(partial(run, call, binding)) if self._yields else run(call, binding)


async def _chunks(start: Callable[[], Any]) -> AsyncIterator[Any]:
    async with await start() as stream:
        async for chunk in stream:
            yield chunk


class _MethodRoute(FunctionRoute):
    """Unlike a decorated function, a method is known to be one request."""

    user_code = False

    def __init__(
        self, method: Any, kind: type, provider: str, usage: UsageOf | None, status: StatusOf | None
    ) -> None:
        super().__init__(method, None)
        self.provider, self.endpoint = provider, provider or kind.__name__
        self._status = status
        if usage is not None:
            self.format = _OwnUsage(usage)

    def read(self, call: Call, reply: Any) -> Reading:
        return self.format.read(reply)

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        if self._status and isinstance(error, Exception) and (status := self._status(error)):
            return rejection(status, str(error), getattr(error, "headers", None) or {})
        return super().failure(error)


class _OwnUsage(Arguments):
    def __init__(self, usage: UsageOf) -> None:
        self._usage = usage

    def read(self, reply: Any) -> Reading:
        return Reading(_checked(self._usage, reply))

    def reader(self, request: Request) -> StreamReader:
        return _OwnUsageReader(self._usage)


class _OwnUsageReader(AnyReader):
    def __init__(self, usage: UsageOf) -> None:
        super().__init__()
        self._usage = usage

    def feed(self, chunk: Any) -> int:
        kind = super().feed(chunk)
        if usage := _checked(self._usage, chunk):
            self.usage, self.usage_is_final = usage, True
        return kind


def _checked(read: UsageOf, reply: Any) -> Usage | None:
    """A reply whose usage cannot be read still reaches the caller, and is charged an estimate."""
    try:
        usage = read(reply)
        return None if usage is None else usage.checked()
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
