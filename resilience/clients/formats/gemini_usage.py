"""Reads Gemini's usage, whose fields the SDK spells in snake case and REST in camel case."""

from functools import cache
from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.values import ODD, Fields, believable, count, fields, part, text


@cache
def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def either(body: Fields, name: str) -> Any:
    """A field in either spelling."""
    return body.get(name) or body.get(_camel(name))


_INPUT: Final = {kind.upper(): f"input_{kind}_tokens" for kind in ("audio", "image", "video")}
_OUTPUT: Final = {kind.upper(): f"output_{kind}_tokens" for kind in ("audio", "image", "video")}
_MODALITIES: Final[dict[str, dict[Any, str]]] = {
    "prompt_tokens_details": _INPUT,
    "tool_use_prompt_tokens_details": _INPUT,
    "cache_tokens_details": {"AUDIO": "cached_audio_tokens"},
    "candidates_tokens_details": _OUTPUT,
}
_SDK_NAMES: Final = (
    *("prompt_token_count", "tool_use_prompt_token_count", "cached_content_token_count"),
    *("candidates_token_count", "thoughts_token_count", "service_tier", "traffic_type"),
    *_MODALITIES,
)
_REST_NAMES: Final = tuple(map(_camel, _SDK_NAMES))


def gemini_usage(reported: Any) -> Usage | None:
    used = fields(reported)
    names = _REST_NAMES if used.get("prompt_token_count") is None else _SDK_NAMES
    prompt, tools, cached, written, thoughts, tier, traffic, *details = map(used.get, names)
    try:
        thoughts = part(thoughts)
        usage = Usage(count(prompt) + part(tools), part(written) + thoughts, part(cached))
        usage.reasoning_tokens = thoughts
        for listed, modalities in zip(details, _MODALITIES.values(), strict=True):
            for each in listed or ():
                detail = fields(each)
                if name := modalities.get(detail.get("modality")):
                    tokens = part(either(detail, "token_count"))
                    setattr(usage, name, getattr(usage, name) + tokens)
    except ODD:
        return None
    if named := text(tier or traffic):
        named = named.lower().removeprefix("on_demand").strip("_")
        usage.service_tier = named if named not in ("", "standard") else None
    return believable(usage)
