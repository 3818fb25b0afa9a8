"""Where litellm will send a request, and with which key."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final

from budgets.prices import provider_of
from resilience.clients.adapter import AT_DEPLOYMENTS, ClientRoute, is_from
from resilience.clients.formats.openai_chat import CHAT
from resilience.clients.litellm_loader import load, loaded
from resilience.core.errors import UnsuitableTargetError
from resilience.core.format import Format
from resilience.core.route import Target

_ACCESS: Final = (
    *("api_", "aws_", "azure_", "vertex_", "base_url", "client", "custom_llm_provider"),
    *("default_headers", "deployment_id", "extra_headers", "extra_query", "headers"),
    *("organization", "tenant_id"),
)
_HOMES: Final = {
    "openai": "https://api.openai.com",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "openrouter": "https://openrouter.ai/api/v1",
    "ollama": "http://localhost:11434",
}
_DEFAULT_RETRIES: Final = {"openai": 2, "azure": 2}


def split_access(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """litellm's arguments as the request, and the keys, addresses and headers to send it with."""
    access = {k: v for k, v in arguments.items() if k.startswith(_ACCESS) and v is not None}
    return {k: v for k, v in arguments.items() if not k.startswith(_ACCESS)}, access


def access_of(target: Target, wire: Format = CHAT) -> tuple[dict[str, Any], dict[str, Any]]:
    """A target's parameters and access, with the key and address of its client if it has one."""
    params, access = split_access(target.params or {})
    client = target.client
    if client is None:
        return params, access
    if is_from(client, "openai", "BaseAzureClient") and client._azure_endpoint:
        provider, address = "azure", client._azure_endpoint
        if client._azure_deployment and wire.name in AT_DEPLOYMENTS:
            address = client.base_url
        access = {"api_version": client._api_version, **access}
    elif is_from(client, "openai", "BaseClient"):
        provider, address = "openai", client.base_url
    elif is_from(client, "anthropic", "Anthropic") or is_from(
        client, "anthropic", "AsyncAnthropic"
    ):
        provider, address = "anthropic", client.base_url
    elif is_from(client, "google.genai", "Client") and not client.vertexai:
        client = client._api_client
        options = client._http_options
        provider, address = "gemini", f"{options.base_url.rstrip('/')}/{options.api_version}"
    else:
        provider = address = ""
    if not provider or not client.api_key:
        raise UnsuitableTargetError(
            f"a {type(target.client).__name__} cannot take this client's requests; "
            'name the model with its provider, as in "bedrock/...", and leave client= out'
        )
    found = {"api_base": str(address).rstrip("/"), "api_key": client.api_key}
    if headers := getattr(client, "_custom_headers", None):
        found["extra_headers"] = {k: v for k, v in headers.items() if isinstance(v, str)}
    return params, {**found, "custom_llm_provider": provider, **access}


@lru_cache(maxsize=1024)
def _resolved(model: str, provider: str | None, address: str | None) -> tuple[str, str]:
    """litellm's name for the model's provider, and that provider's address if it tells."""
    _, provider, _, address = load().get_llm_provider(model, provider, address)
    return provider or "", address or ""


def provider_named(model: str, access: Mapping[str, Any], fallback: bool = False) -> str:
    return _lookup(model, access, fallback)[0]


def _lookup(model: str, access: Mapping[str, Any], fallback: bool) -> tuple[str, str]:
    provider = access.get("custom_llm_provider")
    if loaded() is None:  # It is being imported, which an event loop must not wait for.
        return provider or provider_of(model), ""
    try:
        return _resolved(model, provider, address_in(access))
    except load().BadRequestError:
        if not fallback:
            raise
        raise UnsuitableTargetError(
            f'litellm cannot tell who serves {model!r}; name it as "provider/model"'
        ) from None


def address_in(access: Mapping[str, Any]) -> str | None:
    address = getattr(access.get("client"), "base_url", None)  # litellm uses a client as it is
    address = address or access.get("api_base") or access.get("base_url")
    return str(address) if address else None


def route_for(
    kind: Callable[..., ClientRoute],
    wire: Format,
    model: str,
    access: Mapping[str, Any],
    retries: Any,
    fallback: bool = True,
) -> ClientRoute:
    """Names the server and the key as litellm will find them, and as its own SDK's route does."""
    litellm, environ = loaded(), os.environ
    provider, usual = _lookup(model, access, fallback)
    family = provider.removesuffix("_chat").removesuffix("_converse")
    name = family.upper()
    address = (
        address_in(access) or (litellm and litellm.api_base) or environ.get(f"{name}_BASE_URL")
    )
    address = address or environ.get(f"{name}_API_BASE") or usual or _HOMES.get(family)
    secret = access.get("api_key") or getattr(access.get("client"), "api_key", None)
    secret = secret or (litellm and litellm.api_key) or environ.get(f"{name}_API_KEY")
    if family == "bedrock":
        region = access.get("aws_region_name") or environ.get("AWS_REGION_NAME")
        region = region or environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION")
        address = address or access.get("aws_bedrock_runtime_endpoint")
        address = address or environ.get("AWS_BEDROCK_RUNTIME_ENDPOINT")
        address = address or f"https://bedrock-runtime.{region}.amazonaws.com"
        secret = secret or access.get("aws_access_key_id") or environ.get("AWS_ACCESS_KEY_ID")
    elif family == "vertex_ai" and not address:
        region = access.get("vertex_location") or environ.get("VERTEXAI_LOCATION") or "us-central1"
        address = f"https://{region}-aiplatform.googleapis.com".replace("//global-", "//")
    retries = _DEFAULT_RETRIES.get(provider, 0) if retries is None else int(retries)
    return _route(kind, wire, address or f"//{provider}", str(secret or ""), retries, family)


@lru_cache(maxsize=1024)
def _route(kind: Callable[..., ClientRoute], *details: Any) -> ClientRoute:
    return kind(*details)
