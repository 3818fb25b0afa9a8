"""Sends a request through openai or anthropic, and reads what comes back."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import quote

from resilience.clients.adapter import is_from
from resilience.clients.litellm_loader import preload
from resilience.clients.stainless.bridge import bridged
from resilience.clients.stainless.call import UNNAMED, SdkCall
from resilience.clients.stainless.replies import SdkReplies
from resilience.clients.stainless.responses import is_raw, presented, sdk_stream
from resilience.clients.targets import other_provider, own_prefix, without_prefix
from resilience.core.format import Format
from resilience.core.route import Source, Target
from resilience.core.stream import Stream

if TYPE_CHECKING:
    from resilience.clients.stainless.adapter import StainlessAdapter

_SECRETS: Final = ("api_key", "auth_token", "_azure_ad_token", "aws_access_key", "aws_profile")
_KEY_HEADERS: Final = ("authorization", "x-api-key", "api-key")
# These say how to read a request. Any other header may be a secret, and stays with its client.
_PORTABLE_HEADERS: Final = ("x-stainless-", "____stainless", "anthropic-beta", "openai-beta")
_INCIDENTAL_HEADERS: Final = ("x-stainless-", "idempotency-", "traceparent", "x-request-id")


def route_of(
    adapter: "StainlessAdapter", client: Any, wire: Format, options: Any = None
) -> "SdkRoute":
    secret = (options and _key_in(options.headers)) or _key_in(client._custom_headers)
    for name in _SECRETS:
        if secret := secret or getattr(client, name, None):
            break
    secret = secret if isinstance(secret, str) else ""
    # openai's `base_url` runs an import each time. Only its module-level client needs that.
    url = client.__dict__.get("_configured_base_url")
    if url is None or type(client).__name__.endswith("ModuleClient"):
        url = client.base_url
    return _route(adapter, client.__class__, wire, str(url), secret, client.max_retries)


def _key_in(headers: Any) -> str | None:
    for name in headers or ():
        if name.lower() in _KEY_HEADERS and isinstance(value := headers[name], str):
            return value.removeprefix("Bearer ")
    return None


@lru_cache(maxsize=1024)
def _route(
    adapter: "StainlessAdapter", kind: Any, wire: Format, url: str, secret: str, retries: int
) -> "SdkRoute":
    names = " ".join(base.__name__ for base in kind.__mro__)
    cloud = next((name for word, name in adapter.clouds.items() if word in names), "")
    route = SdkRoute(wire, url, secret, retries, cloud)
    route.adapter = adapter
    route.is_async = "AsyncAPIClient" in names
    return route


class SdkRoute(SdkReplies):
    adapter: "StainlessAdapter"
    is_async: bool

    def send(self, call: SdkCall) -> Any:  # type: ignore[override]
        body, model = call.request, call.model
        if "/" in model:
            model = without_prefix(model, call.prefix or self.provider)
        if model != body.get("model") and model != UNNAMED:
            body = {**body, "model": model}
        options = call.attempt_options()
        if body:
            options.__dict__["json_data"] = body
        reply = call.send(call.cast_to, options, **call.how)
        if call.stream or not (options.headers and self.priced):
            return reply
        return _aread(reply) if self.is_async else _read(reply)

    def source(self, call: SdkCall, reply: Any) -> Source | None:  # type: ignore[override]
        if not call.stream:
            return None
        stream = sdk_stream(reply)
        return stream, stream.close

    def present(self, call: SdkCall, reply: Any, stream: Stream) -> Any:  # type: ignore[override]
        return presented(reply, stream, self.is_async)

    def retarget(self, call: SdkCall, target: Target) -> SdkCall:  # type: ignore[override]
        self.check_fallback(call, target)
        request = {**call.request, **(target.params or {})}
        if self._can_use(target.client):
            options = call.options.__copy__()
            headers = (options.headers or {}).items()
            options.headers = {k: v for k, v in headers if k.lower().startswith(_PORTABLE_HEADERS)}
            options.params = {k: v for k, v in options.params.items() if k == "beta"}
            route = route_of(self.adapter, target.client, self.format)
            return call.replace(
                route=route,
                model=target.model,
                request=request,
                prefix=route.provider or own_prefix(target, "", ""),
                client=target.client,
                send=target.client.request,
                options=options,
            )
        if target.client is not None or other_provider(target, self.provider, call.model):
            return bridged(call, target)
        prefix = own_prefix(target, self.provider, call.model)
        options = _at_deployment(call, without_prefix(target.model, prefix))
        return call.replace(model=target.model, request=request, prefix=prefix, options=options)

    def prepare(self, target: Target) -> None:
        if target.client is not None:
            leaves = not self._can_use(target.client)
        else:
            leaves = bool(other_provider(target, self.provider or self.adapter.module, ""))
            leaves &= bool(self.provider or "/" in target.model or target.params)
        if leaves:
            preload()

    def circumstances(self, call: SdkCall) -> Any:
        client, options = call.client, call.options
        headers = {**client._custom_headers, **(options.headers or {})}
        accounts = (getattr(client, name, "") for name in ("organization", "project", "project_id"))
        return [
            f"{client.base_url} {options.url} {client._custom_query} {options.params}",
            [each for each in accounts if isinstance(each, str)],
            {
                name.lower(): value
                for name, value in headers.items()
                if isinstance(value, str) and not name.lower().startswith(_INCIDENTAL_HEADERS)
            },
        ]

    def _can_use(self, client: object) -> bool:
        kind = "AsyncAPIClient" if self.is_async else "SyncAPIClient"
        return is_from(client, self.adapter.module, kind)


def _read(reply: Any) -> Any:
    """`with_streaming_response` leaves the body unread, and the usage is in it."""
    if is_raw(reply):
        reply.http_response.read()
    return reply


async def _aread(sending: Any) -> Any:
    reply = await sending
    if is_raw(reply):
        await reply.http_response.aread()
    return reply


def _at_deployment(call: SdkCall, model: str) -> Any:
    """An Azure client that was built for one deployment would ignore the model's name."""
    start, found, _ = str(call.client.base_url).partition("/deployments/")
    if not found or call.route.format.name == "openai-responses":
        return call.options
    options = call.options.__copy__()
    options.url = f"{start}{found}{quote(model, safe='')}{options.url}"
    return options
