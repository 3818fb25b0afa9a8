"""Sends requests for LLM providers to a fake one, whichever client made them and whenever."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import wrapt

from resilience.core.watch import is_sending

_SDK = re.compile(r"(Async)?(Azure)?(OpenAI|Anthropic\w*)/|google-genai-sdk/|litellm/").match
_MODEL_PATH = re.compile(
    r"(/chat/completions|/v1/(messages|responses|embeddings|completions)|enerateContent"
    r"|/model/.+/(converse|invoke)[\w-]*)$"
).search
_THIS_HOST = ("localhost", "127.0.0.1", "::1", "testserver")

_providers: list[str] = []


@contextmanager
def redirected(provider_url: str) -> Iterator[None]:
    _hook_libraries()
    _providers.append(provider_url)
    try:
        yield
    finally:
        _providers.remove(provider_url)


def _new_url(url: object, headers: Mapping[str, Any] | None) -> str | None:
    """Where the request must go instead, if it is for a provider."""
    if not _providers:
        return None
    parts = urlsplit(str(url))
    if not is_sending():
        # A server on this host may be the app under test, which can have a provider's paths.
        from_sdk = _SDK(str((headers or {}).get("User-Agent", "")))
        if parts.hostname in _THIS_HOST or not (from_sdk or _MODEL_PATH(parts.path)):
            return None
    return _providers[-1] + parts._replace(scheme="", netloc="").geturl()


def _is_fake(url: object) -> bool:
    return any(str(url).startswith(f"{provider}/") for provider in _providers)


@cache
def _hook_libraries() -> None:
    """For good, and idle outside `redirected`. The hooks also keep any proxy out of the way."""
    httpx = {
        f"{client}.{method}": hook
        for client in ("Client", "AsyncClient")
        for method, hook in (("send", _send), ("_transport_for_url", _httpx_transport))
    }
    hooks: dict[str, Mapping[str, Callable[..., Any]]] = {
        "httpx": httpx,
        "httpx2": httpx,
        "requests": {"Session.send": _requests_send},
        "aiohttp": {"ClientSession._request": _aiohttp_request},
        "botocore.httpsession": {
            "URLLib3Session.send": _send,
            "ProxyConfiguration.proxy_url_for": _botocore_proxy,
        },
    }
    for module, methods in hooks.items():
        wrapt.register_post_import_hook(partial(_wrap, methods), module)


def _wrap(methods: Mapping[str, Callable[..., Any]], module: Any) -> None:
    for name, hook in methods.items():
        wrapt.wrap_function_wrapper(module, name, hook)


def _send(send: Any, _: Any, args: Any, kwargs: Any) -> Any:
    _readdress(args[0] if args else kwargs["request"])
    return send(*args, **kwargs)


def _requests_send(send: Any, _: Any, args: Any, kwargs: Any) -> Any:
    moved = _readdress(args[0] if args else kwargs["request"])
    return send(*args, **kwargs | ({"proxies": {}} if moved else {}))


def _readdress(request: Any) -> bool:
    if url := _new_url(request.url, request.headers):
        request.url = type(request.url)(url)
    return url is not None


def _httpx_transport(choose: Any, client: Any, args: Any, kwargs: Any) -> Any:
    return client._transport if _is_fake(args[0]) else choose(*args, **kwargs)


def _botocore_proxy(choose: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return None if _is_fake(args[0]) else choose(*args, **kwargs)


def _aiohttp_request(request: Any, _: Any, args: Any, kwargs: Any) -> Any:
    method, given, *rest = args
    headers = kwargs.get("headers")
    if url := _new_url(given, headers if isinstance(headers, Mapping) else None):
        return request(method, url, *rest, **kwargs | {"proxy": None})
    return request(*args, **kwargs)
