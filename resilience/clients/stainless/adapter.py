"""Catches a client's requests at `request`, through which all its methods and helpers send."""

import re
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any, Self

import wrapt

from resilience.clients.adapter import (
    UNBOUND,
    UNNAMED,
    UNPRICED,
    Adapter,
    Binding,
    is_from,
    recast,
    repeatable,
)
from resilience.clients.litellm_loader import preload
from resilience.clients.stainless.call import SdkCall
from resilience.clients.stainless.route import route_of
from resilience.clients.targets import other_provider
from resilience.core.format import Format
from resilience.core.port import ASYNCIO, BLOCKING, Port, drive
from resilience.core.route import Target
from resilience.core.watch import is_sending
from resilience.engine.entry import enter, watching


class StainlessAdapter(Adapter):
    formats: Mapping[str, Format]
    """By path."""
    unpriced: re.Pattern[str]
    """The other paths that cost money."""
    clouds: Mapping[str, str]
    """The provider that a word in the name of a client's class stands for."""

    def accepts(self, client: object) -> bool:
        return is_from(client, self.module, "BaseClient")

    def wrap(self, client: Any, binding: Binding) -> Any:
        is_async = is_from(client, self.module, "AsyncAPIClient")
        original = recast(client, _AsyncWrapped if is_async else _Wrapped)
        original._resilience, original._resilience_adapter = binding, self
        try:
            return original.copy()  # with resources of its own, and the same connection pool
        except TypeError as error:
            raise TypeError(
                f"stack.wrap needs a copy of this {type(client).__name__}, whose copy() fails. "
                "Let its __init__ pass **kwargs on, or put @stack on the function that uses it."
            ) from error

    def hook(self, module: ModuleType) -> None:
        base = module._base_client
        wrapt.wrap_function_wrapper(base, "SyncAPIClient.request", partial(self._see, BLOCKING))
        wrapt.wrap_function_wrapper(base, "AsyncAPIClient.request", partial(self._see, ASYNCIO))

    def prepare(self, target: Target, client: Any = None) -> None:
        if client is not None:
            route_of(self, client, UNPRICED).prepare(target)
        elif target.client is None:
            if other_provider(target, self.module, ""):
                preload()
        elif not self.accepts(target.client):
            preload()

    def format_of(self, options: Any) -> Format | None:
        """None for a request that runs no model."""
        if options.method != "post" and options.method != "POST":
            return None
        if wire := self.formats.get(options.url):
            return wire
        path = "/" + options.url.partition("?")[0].strip("/")
        # `client.post` may be given a whole address, or a longer path.
        if wire := next((w for end, w in self.formats.items() if path.endswith(end)), None):
            return wire
        return UNPRICED if self.unpriced.fullmatch(path) else None

    async def plain(self, body: dict[str, Any], port: Port) -> dict[str, Any]:
        """The body as plain data, which can be measured and sent again."""
        return body

    async def request(
        self,
        client: Any,
        send: Any,
        port: Port,
        binding: Binding,
        cast_to: Any,
        options: Any,
        **how: Any,
    ) -> Any:
        wire = self.format_of(options)
        if wire is None or is_sending():
            if wire is not None:  # litellm's own client, say, whose retries would multiply ours
                options.max_retries = 0
            return await port.result(send(cast_to, options, **how))
        if options.files:
            options.files = repeatable(options.files)
        body = await self.plain(_body(options), port)
        route = route_of(self, client, wire, options)
        model = route.deployment or body.get("model") or client.__dict__.get("_azure_deployment")
        call = SdkCall(
            route,
            model if model and isinstance(model, str) else UNNAMED,
            body,
            port,
            bool(how.get("stream")) and wire is not UNPRICED,
        )
        call.client, call.send, call.options = client, send, options
        call.cast_to, call.how = cast_to, how
        return await enter(call, *binding)

    def _see(self, port: Port, send: Any, client: Any, args: Any, kwargs: Any) -> Any:
        if not (watching() or is_sending()):
            return send(*args, **kwargs)
        request = self.request(client, send, port, UNBOUND, *args, **kwargs)
        return request if port.is_async else drive(request)


def _body(options: Any) -> dict[str, Any]:
    body = options.json_data
    if body is None and isinstance(options.content, bytes):
        return {}
    if not options.extra_json:
        return body if type(body) is dict else dict(body or {})
    merged = {**(body or {}), **options.extra_json}
    return {name: value for name, value in merged.items() if type(value).__name__ != "Omit"}


class _Bound:
    _resilience = UNBOUND
    _resilience_adapter: StainlessAdapter

    def copy(self, **options: Any) -> Self:
        copied: Self = super().copy(**options)  # type: ignore[misc]
        copied._resilience, copied._resilience_adapter = self._resilience, self._resilience_adapter
        return copied

    with_options = copy


class _Wrapped(_Bound):
    def request(self, *args: Any, **kwargs: Any) -> Any:
        send, adapter = super().request, self._resilience_adapter  # type: ignore[misc]
        return drive(adapter.request(self, send, BLOCKING, self._resilience, *args, **kwargs))


class _AsyncWrapped(_Bound):
    async def request(self, *args: Any, **kwargs: Any) -> Any:
        send, adapter = super().request, self._resilience_adapter  # type: ignore[misc]
        return await adapter.request(self, send, ASYNCIO, self._resilience, *args, **kwargs)
