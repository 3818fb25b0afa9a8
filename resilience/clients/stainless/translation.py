"""How litellm is asked for what a request of each API asks, and which requests it cannot be."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from resilience.clients.litellm_streams import WithoutGuesses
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
    *("text", "input_text", "output_text", "refusal", "image", "image_url", "input_image"),
    *("document", "file", "input_file", "input_audio", "message", "reasoning", "thinking"),
    *("redacted_thinking", "tool_use", "tool_result", "function_call", "function_call_output"),
}
_ALWAYS_TAKEN: Final = {"model", "messages", "stream", "stream_options"}


def portable(request: Request, model: str) -> dict[str, Any]:
    """The request without what only its own provider knows, if that leaves its meaning whole."""
    kept = {
        name: value
        for name, value in request.items()
        if name not in _BOOKKEEPING and value not in (None, [], _DEFAULTS.get(name))
    }
    for tool in kept.get("tools", ()):
        if tool.get("type") != "function" and "input_schema" not in tool:
            raise _unsuitable("a tool that only the first provider has")
    for part in _parts(kept.get("messages") or kept.get("input")):
        if part.get("type", "message") not in _PORTABLE_PARTS or part.get("audio"):
            raise _unsuitable("content of a kind that only the first provider knows")
        places = (part, part.get("source"), part.get("file"))
        if any(isinstance(place, Mapping) and place.get("file_id") for place in places):
            raise _unsuitable("a file that the first provider stores")
        if part.get("type") == "document" and (part.get("citations") or {}).get("enabled"):
            raise _unsuitable("citations")
    if "claude" in model:
        wanted = kept.get("response_format") or kept.get("text", {}).get("format") or {}
        if wanted.get("type") == "json_object":
            raise _unsuitable("JSON mode without a schema")
        if kept.get("temperature", 0) > 1:
            raise _unsuitable("a temperature above 1")
    return kept


def _parts(content: object) -> Iterator[Mapping[str, Any]]:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, Mapping):
            yield part
            yield from _parts(part.get("content") or part.get("output"))


def _unsuitable(what: str) -> UnsuitableTargetError:
    return UnsuitableTargetError(f"the request has {what}")


def _only(request: Request, known: set[str]) -> None:
    if unknown := sorted(request.keys() - known):
        raise _unsuitable(f"{', '.join(unknown)}, which this model does not take")


class Translation:
    """One attempt's way to litellm and back. This one is for chat, which litellm speaks itself."""

    function = "completion"

    def __init__(self, litellm: Any, model: str, provider: str) -> None:
        self.litellm, self.model, self.provider = litellm, model, provider

    def request(self, request: dict[str, Any]) -> dict[str, Any]:
        taken = self.litellm.get_supported_openai_params(self.model, self.provider) or ()
        _only(request, {*_ALWAYS_TAKEN, *taken})
        return request

    def reply(self, reply: Any) -> Any:
        return _json(reply)

    def events(self, stream: Any) -> Any:
        return WithoutGuesses(stream, keep_usage=False)

    def event(self, event: Any) -> Any:
        return _json(event)


class ResponsesTranslation(Translation):
    function = "responses"

    def request(self, request: dict[str, Any]) -> dict[str, Any]:
        request.pop("stream_options", None)
        known = {"input", "instructions", "max_output_tokens", "parallel_tool_calls", "reasoning"}
        known |= {"model", "stream", "temperature", "text", "tool_choice", "tools", "top_p"}
        _only(request, known)
        return request

    def events(self, stream: Any) -> Any:
        return stream


class EmbeddingTranslation(Translation):
    function = "embedding"

    def request(self, request: dict[str, Any]) -> dict[str, Any]:
        return request


class MessagesTranslation(Translation):
    def request(self, request: dict[str, Any]) -> dict[str, Any]:
        from litellm.llms.anthropic.messages.adapters.transformation import (
            LiteLLMAnthropicMessagesAdapter,
        )

        known = {"max_tokens", "messages", "model", "output_config", "output_format", "stream"}
        known |= {"stop_sequences", "system", "temperature", "thinking", "tool_choice", "tools"}
        _only(request, {*known, "top_k", "top_p"})
        if "claude" not in self.model and request["messages"][-1].get("role") == "assistant":
            raise _unsuitable("the start of a reply, which only Claude continues")
        self._adapter = LiteLLMAnthropicMessagesAdapter()
        chat, self._tool_names = self._adapter.translate_anthropic_to_openai(
            {**request, "model": self.model}, custom_llm_provider=self.provider
        )
        if request.get("tool_choice", {}).get("disable_parallel_tool_use"):
            chat["parallel_tool_calls"] = False
        if request.get("stream"):
            chat["stream_options"] = {"include_usage": True}
        top_k = {"top_k": chat.pop("top_k")} if "top_k" in chat and self._has_top_k() else {}
        return super().request(chat) | top_k

    def reply(self, reply: Any) -> Any:
        return self._adapter.translate_openai_response_to_anthropic(reply, self._tool_names)

    def events(self, stream: Any) -> Any:
        from litellm.llms.anthropic.messages.adapters.streaming_iterator import (
            AnthropicStreamWrapper,
        )

        return AnthropicStreamWrapper(super().events(stream), self.model, self._tool_names)

    def event(self, event: Any) -> Any:
        return event

    def _has_top_k(self) -> bool:
        return "claude" in self.model or "gemini" in self.model


def _json(reply: Any) -> Any:
    body = reply.model_dump(mode="json", exclude_none=True, warnings=False)
    for choice in body.get("choices", ()):
        # The caller may send this message back to a provider that refuses unknown fields.
        (choice.get("message") or choice.get("delta") or {}).pop("provider_specific_fields", None)
    return body


TRANSLATIONS: Final = {
    "openai-chat": Translation,
    "openai-embeddings": EmbeddingTranslation,
    "openai-responses": ResponsesTranslation,
    "anthropic-messages": MessagesTranslation,
}
