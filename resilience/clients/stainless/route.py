"""Sends a request through openai or anthropic, and reads what comes back."""

from collections.abc import Mapping
from functools import lru_cache
from secrets import token_hex
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import quote

from resilience.clients.adapter import DEPLOYMENTS, UNNAMED, is_from
from resilience.clients.litellm_loader import preload
from resilience.clients.stainless.bridge import bridged
from resilience.clients.stainless.call import SdkCall
from resilience.clients.stainless.replies import SdkReplies
from resilience.clients.stainless.responses import is_raw, presented, sdk_stream
from resilience.clients.targets import other_provider, own_prefix, without_prefix
from resilience.core.errors import UnsuitableTargetError
from resilience.core.format import Format
from resilience.core.route import Source, Target
from resilience.core.stream import Stream

if TYPE_CHECKING:
    from resilience.clients.stainless.adapter import StainlessAdapter

_SECRETS: Final = ("api_key", "auth_token", "_azure_ad_token", "aws_access_key", "aws_profile")
_ACCOUNTS: Final = ("organization", "project", "project_id")
_SENDING: Final = ("api_key", "extra_body", "extra_headers", "extra_query", "timeout")
"""A target's parameters that the SDK's methods keep out of the body."""
_KEY_HEADERS: Final = ("authorization", "x-api-key", "api-key")
# These say how to read a request. Any other header may be a secret, and stays with its client.
_PORTABLE_HEADERS: Final = ("x-stainless-", "____stainless", "anthropic-beta", "openai-beta")
_INCIDENTAL_HEADERS: Final = ("x-stainless-", "idempotency-", "traceparent", "x-request-id")


def route_of(
    adapter: "StainlessAdapter", client: Any, wire: Format, options: Any = None
) -> "SdkRoute":
    own = client.__dict__
    secret = (options and _key_in(options.headers)) or _key_in(client._custom_headers)
    if not secret and (get_key := own.get("_api_key_provider")):
        secret = _stand_in(get_key.__call__)
    for name in _SECRETS:
        if secret := secret or getattr(client, name, None):
            break
    secret = secret if isinstance(secret, str) else ""
    if own.get("organization") or own.get("project") or own.get("project_id"):
        secret += "".join(
            f" {name}={own[name]}" for name in _ACCOUNTS if type(own.get(name)) is str
        )
    # openai's `base_url` runs an import each time. Only its module-level client needs that.
    url = own.get("_configured_base_url")
    if url is None or type(client).__name__.endswith("ModuleClient"):
        url = client.base_url
    return _route(adapter, client.__class__, wire, str(url), secret, client.max_retries)


@lru_cache(maxsize=1024)
def _stand_in(get_key: object) -> str:
    """Names a function that gives keys, which we must not call more often than the SDK does."""
    return token_hex(16)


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
    if route.deployment:
        route = _DeploymentRoute(wire, url, secret, retries, cloud)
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
        client, params = target.client, target.params or {}
        if self._can_use(client):
            prefix, options = own_prefix(target, "", ""), _without_secrets(call.options)
        elif client is not None or other_provider(target, self.provider, call.model):
            return bridged(call, target)
        else:
            prefix, options = own_prefix(target, self.provider, call.model), call.options
        if "api_key" in params:
            client = _with_key(client or call.client, params["api_key"])
            options = _without_secrets(options)
        if client is not None:
            route = route_of(self.adapter, client, self.format)
            call = call.replace(route=route, client=client, send=client.request)
            prefix = route.provider or prefix
        body = {name: value for name, value in params.items() if name not in _SENDING}
        return call.replace(
            model=(target.client is not None and route.deployment) or target.model,
            request={**call.request, **body, **(params.get("extra_body") or {})},
            prefix=prefix,
            options=_sent_as(options, params),
        )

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
        return [
            f"{client.base_url} {options.url} {client._custom_query} {options.params}",
            {
                name.lower(): value
                for name, value in headers.items()
                if isinstance(value, str) and not name.lower().startswith(_INCIDENTAL_HEADERS)
            },
        ]

    def _can_use(self, client: object) -> bool:
        kind = "AsyncAPIClient" if self.is_async else "SyncAPIClient"
        return is_from(client, self.adapter.module, kind)


class _DeploymentRoute(SdkRoute):
    """An Azure client that was built for one deployment, and ignores the model in a request."""

    def send(self, call: SdkCall) -> Any:  # type: ignore[override]
        wanted = without_prefix(call.model, call.prefix or self.provider)
        if wanted == self.deployment:  # The request goes as it was written.
            return super().send(call.replace(model=UNNAMED))
        options = call.options.__copy__()
        start = self.url.partition(DEPLOYMENTS)[0]
        options.url = f"{start}{DEPLOYMENTS}{quote(wanted, safe='')}{options.url}"
        return super().send(call.replace(options=options))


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


def _without_secrets(options: Any) -> Any:
    options = options.__copy__()
    headers = (options.headers or {}).items()
    options.headers = {k: v for k, v in headers if k.lower().startswith(_PORTABLE_HEADERS)}
    options.params = {k: v for k, v in options.params.items() if k == "beta"}
    return options


def _with_key(client: Any, key: str) -> Any:
    """A client for another account at the same server."""
    try:
        client = client.copy(api_key=key)
    except TypeError:
        raise UnsuitableTargetError("this client takes no api_key; give it a client=") from None
    vars(client).update({name: None for name in _ACCOUNTS if type(vars(client).get(name)) is str})
    client._custom_headers = {
        name: value
        for name, value in client._custom_headers.items()
        if name.lower() not in _KEY_HEADERS
    }
    return client


def _sent_as(options: Any, params: Mapping[str, Any]) -> Any:
    options = options.__copy__()
    options.headers = {**(options.headers or {}), **(params.get("extra_headers") or {})}
    options.params = {**options.params, **(params.get("extra_query") or {})}
    options.timeout = params.get("timeout", options.timeout)
    return options
