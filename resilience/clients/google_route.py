"""Sends a request through google-genai, and reads what comes back."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, Final

from budgets.prices import bare_name
from resilience.clients.adapter import ClientCall, ClientRoute, is_from
from resilience.clients.google_streams import Chunks, StreamedResponse, drop_unreadable_usage
from resilience.clients.targets import check_stays
from resilience.core.format import Format, Reading
from resilience.core.route import Source, Target
from resilience.core.stream import Stream

MODEL_IN_URL: Final = re.compile(r"/(?P<model>[^/]+):(?P<method>[A-Za-z]+)(\?.*)?$")
_DEFAULT_ATTEMPTS: Final = 5


def route_of(api: Any, wire: Format, request: Any, options: Any = None) -> "GoogleRoute":
    retry = getattr(options, "retry_options", None) or api._http_options.retry_options
    attempts = (
        1 if retry is None else _DEFAULT_ATTEMPTS if retry.attempts is None else retry.attempts
    )
    server = "/".join(request.url.split("/", 3)[:3])
    key = request.headers.get("x-goog-api-key") or api.project or ""
    provider = "vertex_ai" if api.vertexai else "gemini"
    return _route(wire, server, key, max(attempts - 1, 0), provider)


@cache
def _one_attempt() -> Any:
    types = sys.modules["google.genai.types"]
    return types.HttpOptions(retry_options=types.HttpRetryOptions(attempts=1))


class Reply:
    """An HTTP response to the SDK, and a `GenerateContentResponse` to a layer that looks at it."""

    def __init__(self, headers: Mapping[str, str], text: str) -> None:
        self.headers = headers
        self.response_stream = [text]

    def body(self) -> Any:
        try:
            return json.loads(self.response_stream[0])
        except ValueError:
            return None

    @cached_property
    def _typed(self) -> Any:
        response = sys.modules["google.genai.types"].GenerateContentResponse
        return response._from_response(response=self.body() or {}, kwargs={})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._typed, name)


class GoogleRoute(ClientRoute):
    def send(self, call: ClientCall) -> Any:  # type: ignore[override]
        request = call.options
        url = request.url
        if (named := MODEL_IN_URL.search(url)) and named["model"] != call.model:
            url = url[: named.start("model")] + bare_name(call.model) + url[named.end("model") :]
        request = replace(request, url=url, data=call.request, headers=dict(request.headers))
        response = call.send(request, _one_attempt(), stream=call.stream)
        if call.stream:
            return response
        return _async_reply(response) if call.port.is_async else _reply(response)

    def read(self, call: ClientCall, reply: Reply) -> Reading:  # type: ignore[override]
        body = reply.body()
        if drop_unreadable_usage(body):
            reply.response_stream[0] = json.dumps(body)
        return self.format.read(body)

    def source(self, call: ClientCall, reply: Any) -> Source | None:  # type: ignore[override]
        if not call.stream:
            return None
        chunks = Chunks(reply, call.port.is_async)
        return chunks, chunks.aclose if call.port.is_async else chunks.close

    def present(self, call: ClientCall, reply: Any, stream: Stream) -> Any:  # type: ignore[override]
        return StreamedResponse(reply.headers, stream)

    def retarget(self, call: ClientCall, target: Target) -> ClientCall:  # type: ignore[override]
        self.check_fallback(call, target)
        is_google = any(
            is_from(target.client, "google.genai", n) for n in ("Client", "AsyncClient")
        )
        check_stays(target, self.provider, call.model, is_google)
        call = call.replace(model=target.model, request=_with_params(call.request, target.params))
        if target.client is None:
            return call
        api = target.client._api_client
        named = MODEL_IN_URL.search(call.options.url)
        folder = "publishers/google/models" if api.vertexai else "models"
        request = api._build_request("post", f"{folder}{named[0] if named else ''}", {})
        return call.replace(
            route=route_of(api, self.format, request),
            send=api._async_request if call.port.is_async else api._request,
            options=request,
        )

    def circumstances(self, call: ClientCall) -> Any:
        return [call.options.url, call.options.headers]

    def dump(self, call: ClientCall, reply: Reply) -> Any:  # type: ignore[override]
        return reply.body() if self.priced else None

    def load(self, call: ClientCall, dumped: Any) -> Reply:  # type: ignore[override]
        return Reply({"content-type": "application/json"}, json.dumps(dumped))

    def dump_chunk(self, call: ClientCall, chunk: Any) -> Any:
        return chunk

    def load_stream(self, call: ClientCall, dumped: list[Any]) -> tuple[Any, list[Any]]:
        return Reply({"content-type": "text/event-stream"}, ""), dumped


_route: Final = lru_cache(maxsize=1024)(GoogleRoute)


def _reply(response: Any) -> Reply:
    return Reply(response.headers, response.response_stream[0] if response.response_stream else "")


async def _async_reply(sending: Any) -> Reply:
    return _reply(await sending)


def _with_params(request: Mapping[str, Any], params: Mapping[str, Any] | None) -> Any:
    """A target's parameters are generation options, as in `GenerateContentConfig`."""
    if not params:
        return request
    config = {_camel(name): value for name, value in params.items()}
    return {**request, "generationConfig": {**request.get("generationConfig", {}), **config}}


def _camel(name: str) -> str:
    return re.sub(r"_([a-z])", lambda letter: letter[1].upper(), name)
