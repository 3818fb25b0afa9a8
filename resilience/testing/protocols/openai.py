"""OpenAI's chat completions, legacy completions, embeddings and model list."""

import base64
import json
import struct
from collections.abc import Iterator, Mapping
from typing import ClassVar

from resilience.testing.answer import Answer
from resilience.testing.protocols.base import Fault, Json, Protocol, sse

CREATED = 1_798_891_200


class OpenAIProtocol(Protocol):
    error_types: ClassVar[Mapping[int, str]] = {
        400: "invalid_request_error",
        429: "requests",
        500: "server_error",
    }
    _error_codes: ClassVar[Mapping[int, str]] = {
        401: "invalid_api_key",
        404: "model_not_found",
        429: "rate_limit_exceeded",
    }

    def error(self, fault: Fault) -> Json:
        code = fault.code or self._error_codes.get(fault.status)
        if fault.type == "insufficient_quota":
            code = fault.code or fault.type
        return {
            "error": {"message": fault.message, "type": fault.type, "param": None, "code": code}
        }


class Completions(OpenAIProtocol):
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def output_cap(self, body: Json) -> int | None:
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def billed_output(self, answer: Answer) -> int:
        return answer.usage.output_tokens * _choice_count(answer)

    def whole(self, answer: Answer) -> Json:
        choices = _choices(answer, self.content(answer), self.finish_reason(answer))
        return {**_envelope(answer, self.whole_object), "choices": choices, **_usage(answer)}

    def content(self, answer: Answer) -> Json:
        return {"text": answer.text}

    def delta(self, text: str | None) -> Json:
        return {"text": text or ""}

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        return (self.chunk(answer, self.delta(piece)) for piece in answer.pieces)

    def end(self, answer: Answer) -> bytes:
        events = self.chunk(answer, self.delta(None), self.finish_reason(answer))
        options = answer.request.body.get("stream_options") or {}
        if options.get("include_usage") and (usage := _usage(answer)):
            events += sse({**_envelope(answer, self.chunk_object), "choices": [], **usage})
        return events + b"data: [DONE]\n\n"

    def chunk(self, answer: Answer, content: Json, finish_reason: str | None = None) -> bytes:
        envelope = _envelope(answer, self.chunk_object)
        choices = _choices(answer, content, finish_reason)
        return b"".join(sse({**envelope, "choices": [choice]}) for choice in choices)


class Chat(Completions):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
        if calls := _tool_calls(answer):
            message |= {"content": answer.text or None, "tool_calls": calls}
        return {"message": message}

    def delta(self, text: str | None) -> Json:
        return {"delta": {} if text is None else {"content": text}}

    def start(self, answer: Answer) -> bytes:
        return self.chunk(answer, {"delta": {"role": "assistant", "content": "", "refusal": None}})

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        yield from super().chunks(answer)
        for index, call in enumerate(_tool_calls(answer)):
            named = {**call, "function": {**call["function"], "arguments": ""}}
            arguments = {"function": {"arguments": call["function"]["arguments"]}}
            yield b"".join(
                self.chunk(answer, {"delta": {"tool_calls": [{"index": index, **part}]}})
                for part in (named, arguments)
            )


class Embeddings(OpenAIProtocol):
    def billed_output(self, answer: Answer) -> int:
        return 0

    def whole(self, answer: Answer) -> Json:
        body = answer.request.body
        inputs = body.get("input")
        is_batch = isinstance(inputs, list) and inputs and not isinstance(inputs[0], int)
        vector = [0.5] * (body.get("dimensions") or 4)
        packed = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        embedding = packed if body.get("encoding_format") == "base64" else vector
        tokens = answer.usage.input_tokens
        return {
            "object": "list",
            "model": answer.model,
            "data": [
                {"object": "embedding", "index": index, "embedding": embedding}
                for index in range(len(inputs) if is_batch else 1)
            ],
            **answer.usage_field("usage", {"prompt_tokens": tokens, "total_tokens": tokens}),
        }


class Models(OpenAIProtocol):
    runs_model = False

    def whole(self, answer: Answer) -> Json:
        """With the fields of Anthropic's list too, which has the same path."""
        model = {"id": "fake-model", "object": "model", "created": CREATED, "owned_by": "fake"}
        model |= {"type": "model", "display_name": "Fake", "created_at": "2027-01-02T12:00:00Z"}
        return {"object": "list", "data": [model], "has_more": False}


def _choice_count(answer: Answer) -> int:
    return answer.request.body.get("n") or 1


def _choices(answer: Answer, content: Json, finish_reason: str | None) -> list[Json]:
    return [
        {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
        for index in range(_choice_count(answer))
    ]


def _envelope(answer: Answer, kind: str) -> Json:
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": kind,
        "created": CREATED,
        "model": answer.model,
    }


def _tool_calls(answer: Answer) -> list[Json]:
    return [
        {
            "id": f"call_{answer.id}_{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for index, call in enumerate(answer.tool_calls)
    ]


def input_details(answer: Answer) -> Json:
    usage = answer.usage
    written = {"cache_write_tokens": usage.cache_write_tokens} if usage.cache_write_tokens else {}
    return {"cached_tokens": usage.cached_tokens, **written}


def _usage(answer: Answer) -> Json:
    usage = answer.usage
    counted = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": input_details(answer),
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    return answer.usage_field("usage", counted)
