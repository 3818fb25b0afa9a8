"""Reads the usage object of OpenAI's chat and completions APIs, and its many dialects."""

from decimal import Decimal
from typing import Any, Final

from budgets.money import usd
from budgets.usage import Usage
from resilience.clients.formats.values import ODD, Fields, believable, count, fields, part, text

_MAX_COST: Final = 100_000
_PLAIN_KEYS: Final = frozenset(
    {"prompt_tokens", "completion_tokens", "total_tokens"}
    | {"prompt_tokens_details", "completion_tokens_details"}
)


def chat_usage(reported: Any, service_tier: Any = None) -> Usage | None:
    try:
        used = fields(reported)
        usage = Usage(count(used.get("prompt_tokens")), count(used.get("completion_tokens")))
        if (details := used.get("prompt_tokens_details")) is not None:
            _add_input_details(usage, fields(details))
        if (details := used.get("completion_tokens_details")) is not None:
            _add_output_details(usage, fields(details))
        if type(used) is not dict or not _PLAIN_KEYS.issuperset(used):
            _add_dialects(usage, used)
            usage.cost = stated_cost(reported, used)
        total = used.get("total_tokens")
        if total != usage.input_tokens + usage.output_tokens:
            _add_uncounted_reasoning(usage, total)
        if service_tier and service_tier != "default":
            usage.service_tier = usage.service_tier or text(service_tier)
    except ODD:
        return None
    return believable(usage)


def _add_input_details(usage: Usage, details: Fields) -> None:
    if cached := details.get("cached_tokens"):
        usage.cached_tokens = count(cached)
    if written := details.get("cache_write_tokens") or details.get("cache_creation_tokens"):
        usage.cache_write_tokens = count(written)
        by_ttl = fields(details.get("cache_creation_token_details"))  # litellm's
        usage.long_cache_write_tokens = part(
            by_ttl.get("ephemeral_1h_input_tokens")
            or fields(details.get("cache_write_tokens_details")).get("ttl_12h_tokens")
        )
    if audio := details.get("audio_tokens"):
        usage.input_audio_tokens = count(audio)
        # Whatever the other tokens cannot account for must have been cached audio.
        usage.cached_audio_tokens = max(0, usage.cached_tokens + audio - usage.input_tokens)
    if images := details.get("image_tokens"):
        usage.input_image_tokens = count(images)
    if searches := details.get("web_search_requests"):
        usage.web_searches = count(searches)


def _add_output_details(usage: Usage, details: Fields) -> None:
    if reasoning := details.get("reasoning_tokens"):
        usage.reasoning_tokens = count(reasoning)
    if audio := details.get("audio_tokens"):
        usage.output_audio_tokens = count(audio)
    if images := details.get("image_tokens"):
        usage.output_image_tokens = count(images)


def _add_uncounted_reasoning(usage: Usage, total: Any) -> None:
    """xAI and Gemini bill reasoning that is in `total_tokens` but not in `completion_tokens`."""
    if type(total) is int and (uncounted := total - usage.total_tokens) > 0:
        usage.output_tokens += count(uncounted)
        usage.reasoning_tokens = usage.reasoning_tokens or uncounted


def _add_dialects(usage: Usage, used: Fields) -> None:
    usage.cached_tokens = usage.cached_tokens or part(
        used.get("prompt_cache_hit_tokens")  # DeepSeek
        or used.get("num_cached_tokens")  # Mistral
        or used.get("cached_tokens")  # Moonshot, Together
        or used.get("cache_read_input_tokens")  # gateways to Anthropic
    )
    if not usage.cache_write_tokens:
        usage.cache_write_tokens = part(used.get("cache_creation_input_tokens"))
    if used.get("cache_read_input_tokens") or used.get("cache_creation_input_tokens"):
        # Some gateways pass on Anthropic's input count, which leaves the cache out.
        in_cache = usage.cached_tokens + usage.cache_write_tokens
        if in_cache > usage.input_tokens:
            usage.input_tokens += in_cache
    if tools := used.get("server_tool_use") or used.get("server_tool_use_details"):
        usage.web_searches = part(fields(tools).get("web_search_requests"))
    if used.get("speed") == "fast":
        usage.service_tier = "fast"
    if used.get("inference_geo") == "us":
        usage.region = "us"


def stated_cost(reported: Any, used: Fields) -> Decimal | None:
    """What OpenRouter, Perplexity or xAI says that it charged. `used` is `reported`'s fields."""
    cost, ticks = used.get("cost"), used.get("cost_in_usd_ticks")
    if cost is None and ticks is None:
        return None
    try:
        if ticks is not None:
            dollars = ticks / 10**10
        elif isinstance(cost, dict):
            dollars = cost["total_cost"]
        elif used.get("is_byok"):  # `cost` is then OpenRouter's fee alone
            dollars = cost + fields(used.get("cost_details"))["upstream_inference_cost"]
        elif used.get("is_byok") is None and (not cost or "litellm" in type(reported).__module__):
            return None  # litellm's own reckoning, or a gateway's zero for "unknown"
        else:
            dollars = cost
        return usd(round(dollars, 12)) if dollars <= _MAX_COST else None
    except ODD:
        return None
