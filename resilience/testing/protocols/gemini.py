"""Gemini's generateContent, on the Gemini API and on Vertex AI."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from resilience.testing.answer import Answer
from resilience.testing.protocols.base import Fault, Json, Protocol, sse

_RPC = "type.googleapis.com/google.rpc"


class GenerateContent(Protocol):
    error_types: ClassVar[Mapping[int, str]] = {
        400: "INVALID_ARGUMENT",
        401: "UNAUTHENTICATED",
        403: "PERMISSION_DENIED",
        404: "NOT_FOUND",
        409: "ABORTED",
        429: "RESOURCE_EXHAUSTED",
        500: "INTERNAL",
        503: "UNAVAILABLE",
        504: "DEADLINE_EXCEEDED",
    }
    finish_reasons: ClassVar[Mapping[str, str]] = {
        "stop": "STOP",
        "length": "MAX_TOKENS",
        "content_filter": "SAFETY",
        "tool_calls": "STOP",
    }

    def output_cap(self, body: Json) -> int | None:
        config = body.get("generationConfig") or {}
        return config.get("maxOutputTokens") or config.get("max_output_tokens")

    def whole(self, answer: Answer) -> Json:
        text: list[Json] = [{"text": answer.text}] if answer.pieces else []
        return self._last(answer, text + _function_calls(answer))

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        prompt = answer.usage.input_tokens
        so_far = {"promptTokenCount": prompt, "totalTokenCount": prompt}
        for part in [{"text": piece} for piece in answer.pieces] + _function_calls(answer):
            yield sse(_response(answer, {"content": _content([part])}, so_far))

    def end(self, answer: Answer) -> bytes:
        return sse(self._last(answer, [{"text": ""}]))

    def keep_alive(self) -> bytes:
        return b"\r\n"

    def error(self, fault: Fault) -> Json:
        details: list[Json] = []
        if fault.code:
            details.append({"@type": f"{_RPC}.ErrorInfo", "reason": fault.code})
        if fault.retry_after is not None:
            details.append({"@type": f"{_RPC}.RetryInfo", "retryDelay": f"{fault.retry_after:g}s"})
        error = {"code": fault.status, "message": fault.message, "status": fault.type}
        return {"error": error | {"details": details}}

    def error_headers(self, fault: Fault) -> dict[str, str]:
        """None: Gemini gives the wait in the body."""
        return {}

    def _last(self, answer: Answer, parts: list[Json]) -> Json:
        usage = answer.usage
        counts = {
            "promptTokenCount": usage.input_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
            "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
            "totalTokenCount": usage.total_tokens,
        }
        candidate = {"content": _content(parts), "finishReason": self.finish_reason(answer)}
        return _response(answer, candidate, {name: n for name, n in counts.items() if n})


def _response(answer: Answer, candidate: Json, counted: Json) -> Json:
    return {
        "candidates": [candidate | {"index": 0}],
        **answer.usage_field("usageMetadata", counted),
        "modelVersion": answer.model,
        "responseId": answer.id,
    }


def _content(parts: list[Json]) -> Json:
    return {"role": "model", "parts": parts}


def _function_calls(answer: Answer) -> list[Json]:
    return [
        {"functionCall": {"name": call.name, "args": call.arguments}} for call in answer.tool_calls
    ]
