"""Anthropic's Messages API: its own, on Vertex AI, and through Bedrock's invoke endpoints."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from resilience.testing.answer import Answer
from resilience.testing.protocols.base import Fault, Json, Protocol, encode, sse
from resilience.testing.protocols.bedrock import BedrockProtocol
from resilience.testing.protocols.eventstream import frame


class Messages(Protocol):
    request_id_header = "request-id"
    error_types: ClassVar[Mapping[int, str]] = {
        400: "invalid_request_error",
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
        504: "timeout_error",
        529: "overloaded_error",
    }
    finish_reasons: ClassVar[Mapping[str, str]] = {
        "stop": "end_turn",
        "length": "max_tokens",
        "content_filter": "refusal",
        "tool_calls": "tool_use",
    }

    def output_cap(self, body: Json) -> int | None:
        return body.get("max_tokens")

    def whole(self, answer: Answer) -> Json:
        content: list[Json] = [{"type": "text", "text": answer.text}] if answer.pieces else []
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": content + _tool_uses(answer),
            "stop_reason": self.finish_reason(answer),
            "stop_sequence": None,
            **answer.usage_field("usage", _usage(answer)),
        }

    def start(self, answer: Answer) -> bytes:
        message: Json = self.whole(answer) | {"content": [], "stop_reason": None}
        if "usage" in message:
            message["usage"] |= {"output_tokens": min(1, answer.usage.output_tokens)}
        return self.event("message_start", message=message)

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        opened = self.event("content_block_start", index=0, content_block=_EMPTY_TEXT)
        for number, piece in enumerate(answer.pieces, start=1):
            delta = {"type": "text_delta", "text": piece}
            events = self.event("content_block_delta", index=0, delta=delta)
            if number == len(answer.pieces):
                events += self.event("content_block_stop", index=0)
            yield opened + events if number == 1 else events
        for index, use in enumerate(_tool_uses(answer), start=1 if answer.pieces else 0):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(use["input"])}
            yield (
                self.event("content_block_start", index=index, content_block=use | {"input": {}})
                + self.event("content_block_delta", index=index, delta=delta)
                + self.event("content_block_stop", index=index)
            )

    def end(self, answer: Answer) -> bytes:
        delta = {"stop_reason": self.finish_reason(answer), "stop_sequence": None}
        usage = answer.usage_field("usage", {"output_tokens": answer.usage.output_tokens})
        return self.event("message_delta", delta=delta, **usage) + self.event("message_stop")

    def keep_alive(self) -> bytes:
        return self.event("ping")

    def error(self, fault: Fault) -> Json:
        details = {"details": {"error_code": fault.code}} if fault.code else {}
        return {"type": "error", "error": {"type": fault.type, "message": fault.message, **details}}

    def error_event(self, fault: Fault) -> bytes:
        return sse(self.error(fault), "error")

    def event(self, name: str, **fields: Any) -> bytes:
        return sse({"type": name, **fields}, name)


class BedrockMessages(BedrockProtocol, Messages):
    """Anthropic's bodies and events, in Bedrock's frames and with Bedrock's errors."""

    def event(self, name: str, **fields: Any) -> bytes:
        payload = base64.b64encode(encode({"type": name, **fields})).decode()
        return frame("chunk", {"bytes": payload})

    def keep_alive(self) -> bytes:
        return self.event("ping")


class TokenCount(Messages):
    runs_model = False

    def whole(self, answer: Answer) -> Json:
        return {"input_tokens": answer.usage.input_tokens}


_EMPTY_TEXT = {"type": "text", "text": ""}


def _tool_uses(answer: Answer) -> list[Json]:
    return [
        {
            "type": "tool_use",
            "id": f"toolu_{answer.id}_{index}",
            "name": call.name,
            "input": call.arguments,
        }
        for index, call in enumerate(answer.tool_calls)
    ]


def _usage(answer: Answer) -> Json:
    usage = answer.usage
    counted: Json = {
        "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }
    if usage.reasoning_tokens:
        counted["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return counted
