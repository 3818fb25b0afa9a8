"""google-genai: the Gemini API and Vertex AI.

Requests are caught where the SDK sends them, so each step of automatic function calling is a call
of its own, and the user's tools run outside of any.
"""

import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import ModuleType
from typing import Any, Final

import wrapt

from resilience.clients.adapter import (
    UNPRICED,
    Adapter,
    Binding,
    ClientCall,
    OpaqueRoute,
    binding_of,
    borrowed,
    is_from,
    is_seen,
    run,
)
from resilience.clients.formats.gemini import GEMINI
from resilience.clients.google_embeddings import GEMINI_EMBEDDINGS
from resilience.clients.google_route import MODEL_IN_URL, route_of
from resilience.clients.google_streams import AsyncLazyStream, LazyStream
from resilience.core.format import Format
from resilience.core.importing import when_imported
from resilience.core.port import ASYNCIO, BLOCKING, Port

_UNPRICED_METHODS: Final = ("predict", "batchGenerateContent", "asyncBatchEmbedContent")
_UNPRICED_JOBS: Final = re.compile(r"/(batchPredictionJobs|tuningJobs|cachedContents)$")


class GoogleAdapter(Adapter):
    module = "google.genai"

    def accepts(self, client: object) -> bool:
        return any(is_from(client, self.module, name) for name in ("Client", "AsyncClient"))

    def wrap(self, client: Any, binding: Binding) -> Any:
        self.install()
        api = borrowed(client._api_client, binding)
        wrapped = borrowed(client, binding)
        for name, part in vars(client).items():
            if name.startswith("_nextgen"):  # built on first use
                setattr(wrapped, name, None)
            elif getattr(part, "_api_client", None) is client._api_client:
                setattr(wrapped, name, type(part)(api))
        # `client.models` outlives `client` in `stack.wrap(Client()).models`.
        api._resilience_owner, wrapped._api_client = client, api
        return wrapped

    def hook(self, module: ModuleType) -> None:
        patch = wrapt.wrap_function_wrapper
        patch(module._api_client, "BaseApiClient._request", partial(_see, BLOCKING))
        patch(module._api_client, "BaseApiClient._async_request", partial(_see, ASYNCIO))
        patch(module.models, "Models.generate_content_stream", _stream)
        patch(module.models, "AsyncModels.generate_content_stream", _async_stream)
        patch(module.live, "AsyncLive.connect", _see_live)
        when_imported("google.genai._gaos.google_genai", _hook_interactions)


def _see(port: Port, send: Any, api: Any, args: Any, kwargs: Any) -> Any:
    binding = binding_of(api)
    if not is_seen(binding):
        return send(*args, **kwargs)
    given = dict(zip(("http_request", "http_options", "stream"), args, strict=False), **kwargs)
    request = given["http_request"]
    named = MODEL_IN_URL.search(request.url)
    wire = _format_of(request, named)
    if wire is None:
        return send(*args, **kwargs)
    model = named["model"] if named else request.url.rpartition("/")[2]
    route = route_of(api, wire, request, given.get("http_options"))
    call = ClientCall(route, model, request.data, port, bool(given.get("stream")))
    call.client, call.send, call.options = api, send, request
    return run(call, binding)


def _format_of(request: Any, named: re.Match[str] | None) -> Format | None:
    if request.method.lower() != "post" or not isinstance(request.data, dict):
        return None
    if named is None:
        return UNPRICED if _UNPRICED_JOBS.search(request.url) else None
    method = named["method"]
    if method in ("generateContent", "streamGenerateContent"):
        return GEMINI
    if method in ("embedContent", "batchEmbedContents") or (
        method == "predict" and "embedding" in named["model"]
    ):
        return GEMINI_EMBEDDINGS
    return UNPRICED if method.startswith(_UNPRICED_METHODS) else None


def _stream(start: Any, models: Any, args: Any, kwargs: Any) -> Any:
    chunks = start(*args, **kwargs)
    return LazyStream(chunks) if is_seen(binding_of(models._api_client)) else chunks


async def _async_stream(start: Any, models: Any, args: Any, kwargs: Any) -> Any:
    chunks = await start(*args, **kwargs)
    return AsyncLazyStream(chunks) if is_seen(binding_of(models._api_client)) else chunks


def _hook_interactions(module: ModuleType) -> None:
    for prefix, port in (("", BLOCKING), ("Async", ASYNCIO)):
        name = f"{prefix}GeminiNextGenInteractions.create"
        wrapt.wrap_function_wrapper(module, name, partial(_see_interaction, port))


def _see_interaction(port: Port, send: Any, interactions: Any, args: Any, kwargs: Any) -> Any:
    api = getattr(interactions, "_api_client", None)
    if api is None or not is_seen(binding_of(api)):
        return send(*args, **kwargs)
    return _run_opaque(api, port, send, kwargs)


@asynccontextmanager
async def _see_live(connect: Any, live: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    api = live._api_client
    async with AsyncExitStack() as exits:

        def send(**options: Any) -> Any:
            return exits.enter_async_context(connect(*args, **options))

        seen = is_seen(binding_of(api))
        yield await (_run_opaque(api, ASYNCIO, send, kwargs) if seen else send(**kwargs))


def _run_opaque(api: Any, port: Port, send: Any, request: Any) -> Any:
    route = OpaqueRoute(UNPRICED, api._http_options.base_url, api.api_key or "", 0, "gemini")
    call = ClientCall(route, str(request.get("model") or "interactions"), request, port)
    call.send = send
    return run(call, binding_of(api))


GOOGLE: Final = GoogleAdapter()
