"""How litellm is asked for what a request of each API asks, and which requests it cannot be."""

from typing import Any, Final

from resilience.clients.litellm_usage import WithoutGuesses, usage_was_reported
from resilience.clients.portability import unsuitable
from resilience.core.format import Request

_ALWAYS_TAKEN: Final = {"model", "messages", "stream", "stream_options"}


def _only(request: Request, known: set[str]) -> None:
    if unknown := sorted(request.keys() - known):
        raise unsuitable(f"{', '.join(unknown)}, which this model does not take")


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
        self._chat = getattr(stream, "litellm_custom_stream_wrapper", None)
        return stream

    def event(self, event: Any) -> Any:
        body = _json(event)
        if "response" in body and self._chat is not None and not usage_was_reported(self._chat):
            body["response"].pop("usage", None)
        return body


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
