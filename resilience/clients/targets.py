"""Decides whose model a fallback's name means."""

from typing import Final

from budgets.catalogue import find
from budgets.names import prefix_of
from budgets.prices import provider_of
from resilience.core.errors import UnsuitableTargetError
from resilience.core.route import Target

_GATEWAYS: Final = ("openrouter", "vercel_ai_gateway", "litellm_proxy")
_MAKERS: Final = ("openai", "anthropic", "gemini")
_OWN_NAMES: Final = ("openrouter/auto", "openrouter/free", "groq/compound")


def other_provider(target: Target, provider: str, model: str) -> str:
    """The provider that the target leaves for, or "" if it stays on the client's own server.

    The client asked `provider` ("" for an unknown server) for `model`.
    """
    prefix, params = prefix_of(target.model), target.params or {}
    if "api_base" in params or "base_url" in params:
        return prefix or provider_of(target.model) or "openai"
    if "api_key" in params:  # It belongs to the provider named, even behind a gateway.
        if prefix:
            return "" if _same(prefix, provider) else prefix
        provider = provider or provider_of(model)
    if not prefix:
        maker = provider_of(target.model) if provider in _MAKERS else ""
        return maker if maker in _MAKERS and maker != provider else ""
    if not provider:
        # A server that takes one prefixed name is a gateway, and takes the others too.
        stays = bool(prefix_of(model)) or prefix == provider_of(model)
    elif provider in (*_MAKERS, "azure", "azure_ai", "bedrock", "vertex_ai"):
        stays = prefix == provider
    else:
        stays = provider in _GATEWAYS or _same(prefix, provider) or _lists(provider, target.model)
    return "" if stays else prefix


def own_prefix(target: Target, provider: str, model: str) -> str:
    """The prefix to take off the name of a target that stays."""
    prefix = prefix_of(target.model)
    if provider:
        return prefix if _same(prefix, provider) else ""
    return "" if prefix_of(model) else prefix


def check_stays(target: Target, provider: str, model: str, same_library: bool) -> None:
    """For a library whose requests are not translated."""
    if target.client is not None and not same_library:
        raise UnsuitableTargetError("its client cannot take requests of this kind")
    if "api_key" in (target.params or ()):
        raise UnsuitableTargetError("give it a client= for the other key, in place of api_key")
    if target.client is None and other_provider(target, provider, model):
        raise UnsuitableTargetError(
            "only openai's and anthropic's requests cross to other providers"
        )


def without_prefix(model: str, prefix: str) -> str:
    if not prefix or model.startswith(_OWN_NAMES):
        return model
    return model.removeprefix(f"{prefix}/")


def _same(prefix: str, provider: str) -> bool:
    return prefix.removesuffix("_chat") == provider


def _lists(provider: str, model: str) -> bool:
    """Whether a host of open models sells one under this very name, such as "openai/gpt-oss"."""
    listing = find(provider, model)
    return listing is not None and listing.seller.id != provider_of(model)
