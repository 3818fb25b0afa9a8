"""Which requests keep their meaning at another provider. litellm drops much without a word."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from resilience.core.errors import UnsuitableTargetError
from resilience.core.format import Request

# These affect the provider's records, speed or price, and never the answer.
_BOOKKEEPING: Final = {
    *("cache_control", "diagnostics", "metadata", "prediction", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier"),
    *("speed", "store", "user"),
}
_DEFAULTS: Final = {
    "background": False,
    "frequency_penalty": 0,
    "include": ["reasoning.encrypted_content"],
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "presence_penalty": 0,
    "truncation": "disabled",
}
_PORTABLE_PARTS: Final = {
    *("text", "input_text", "output_text", "image", "image_url", "input_image"),
    *("document", "file", "input_file", "input_audio", "message", "reasoning", "thinking"),
    *("redacted_thinking", "tool_use", "tool_result", "function_call", "function_call_output"),
}
_RESULTS: Final = ("tool_result", "function_call_output")


def portable(request: Request, first: str, model: str) -> dict[str, Any]:
    """A request for `first` without what only its provider knows, if that leaves it whole."""
    kept = {
        name: value
        for name, value in request.items()
        if name not in _BOOKKEEPING and value not in (None, [], _DEFAULTS.get(name))
    }
    for tool in kept.get("tools", ()):
        if tool.get("type") != "function" and "input_schema" not in tool:
            raise unsuitable("a tool that only the first provider has")
    parts = list(_parts(kept.get("messages") or kept.get("input")))
    for part in parts:
        _check_part(part, model)
        if "gemini" in model and _is_a_result_with_a_link(part):
            raise unsuitable("a link in a tool's result, which litellm drops if it cannot fetch it")
        if "gemini" not in model and "claude" not in model and _is_a_result_with_a_document(part):
            raise unsuitable("a document in a tool's result, which litellm would send as an image")
    if len({part.get("name") for part in parts if part.get("role") == "user"} - {None}) > 1:
        raise unsuitable("several speakers, told apart by name")
    turns = [part for part in parts if "role" in part or "call_id" in part]
    if (
        turns
        and turns[-1].get("role") == "assistant"
        and ("claude" in first) != ("claude" in model)
    ):
        raise unsuitable("the start of a reply, which only Claude continues")
    if "claude" in model:
        wanted = kept.get("response_format") or kept.get("text", {}).get("format") or {}
        if isinstance(wanted, Mapping) and wanted.get("type") == "json_object":
            raise unsuitable("JSON mode without a schema")
        if kept.get("temperature", 0) > 1:
            raise unsuitable("a temperature above 1")
    if "gemini" in model and kept.get("tools") and _one_call_at_a_time(kept):
        raise unsuitable("a ban on parallel tool calls, which Gemini cannot keep")
    if any(part.get("is_error") for part in parts):
        kept["messages"] = [_with_errors_named(each) for each in kept["messages"]]
    return kept


def _with_errors_named(part: Any) -> Any:
    """litellm drops the mark on a tool's result that is an error, so its text must say so."""
    if not isinstance(part, Mapping):
        return part
    content, failed = part.get("content"), part.get("is_error")
    if isinstance(content, list):
        label = [{"type": "text", "text": "Error:"}] if failed else []
        return {**part, "content": [*label, *map(_with_errors_named, content)]}
    return {**part, "content": f"Error: {content or ''}"} if failed else part


def _one_call_at_a_time(request: Request) -> bool:
    """False where one tool is forced, as frameworks do for structured output."""
    choice = request.get("tool_choice")
    choice = choice if isinstance(choice, Mapping) else {}
    banned = request.get("parallel_tool_calls") is False or choice.get("disable_parallel_tool_use")
    return bool(banned) and choice.get("type") not in ("function", "tool")


def _is_a_result_with_a_link(part: Mapping[str, Any]) -> bool:
    is_result = part.get("role") == "tool" or part.get("type") in _RESULTS
    return is_result and any(map(_is_a_link, _parts(part.get("content") or part.get("output"))))


def _is_a_result_with_a_document(part: Mapping[str, Any]) -> bool:
    inside = _parts(part.get("content")) if part.get("type") == "tool_result" else ()
    return any(each.get("type") == "document" for each in inside)


def _is_a_link(part: Mapping[str, Any]) -> bool:
    for name in ("image_url", "file_url", "source"):
        url = place.get("url") if isinstance(place := part.get(name), Mapping) else place
        if isinstance(url, str) and not url.startswith("data:"):
            return True
    return False


def _check_part(part: Mapping[str, Any], model: str) -> None:
    kind = part.get("type", "message")
    if kind not in _PORTABLE_PARTS or part.get("audio"):
        raise unsuitable("content of a kind that only the first provider knows")
    if kind == "input_audio" and "claude" in model:
        raise unsuitable("audio, which Claude cannot hear")
    places = (part, part.get("source"), part.get("file"))
    if any(isinstance(place, Mapping) and place.get("file_id") for place in places):
        raise unsuitable("a file that the first provider stores")
    if kind == "document":
        if (part.get("citations") or {}).get("enabled"):
            raise unsuitable("citations")
        if part.get("context") or part.get("source", {}).get("type") not in ("base64", "url"):
            raise unsuitable("a document of plain text or with a context")


def _parts(content: object) -> Iterator[Mapping[str, Any]]:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, Mapping):
            yield part
            yield from _parts(part.get("content") or part.get("output"))


def unsuitable(what: str) -> UnsuitableTargetError:
    return UnsuitableTargetError(f"the request has {what}")
