"""Amazon Bedrock's Converse API."""

import json
from collections.abc import Iterator, Mapping
from typing import ClassVar

from resilience.testing.answer import Answer
from resilience.testing.protocols.base import Fault, Json, Protocol
from resilience.testing.protocols.eventstream import CONTENT_TYPE, frame


class BedrockProtocol(Protocol):
    """The errors and framing that all of Bedrock's endpoints share."""

    stream_type = CONTENT_TYPE
    request_id_header = "x-amzn-requestid"
    error_types: ClassVar[Mapping[int, str]] = {
        400: "ValidationException",
        401: "UnrecognizedClientException",
        403: "AccessDeniedException",
        404: "ResourceNotFoundException",
        408: "ModelTimeoutException",
        424: "ModelErrorException",
        429: "ThrottlingException",
        500: "InternalServerException",
        503: "ServiceUnavailableException",
    }

    def error(self, fault: Fault) -> Json:
        return {"message": fault.message}

    def error_headers(self, fault: Fault) -> dict[str, str]:
        return super().error_headers(fault) | {"x-amzn-errortype": fault.code or fault.type}

    def error_event(self, fault: Fault) -> bytes:
        name = fault.code or fault.type
        return frame(name[0].lower() + name[1:], self.error(fault), "exception")

    def keep_alive(self) -> bytes:
        return frame("ping", {})


class Converse(BedrockProtocol):
    finish_reasons: ClassVar[Mapping[str, str]] = {
        "stop": "end_turn",
        "length": "max_tokens",
        "content_filter": "content_filtered",
        "tool_calls": "tool_use",
    }

    def output_cap(self, body: Json) -> int | None:
        return (body.get("inferenceConfig") or {}).get("maxTokens")

    def whole(self, answer: Answer) -> Json:
        content: list[Json] = [{"text": answer.text}] if answer.pieces else []
        content += [{"toolUse": use} for use in _tool_uses(answer)]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": self.finish_reason(answer),
            **_metadata(answer),
        }

    def start(self, answer: Answer) -> bytes:
        return frame("messageStart", {"role": "assistant"})

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        for number, piece in enumerate(answer.pieces, start=1):
            stop = _block("Stop", 0) if number == len(answer.pieces) else b""
            yield _block("Delta", 0, delta={"text": piece}) + stop
        for index, use in enumerate(_tool_uses(answer), start=1 if answer.pieces else 0):
            arguments = json.dumps(use.pop("input"))
            yield (
                _block("Start", index, start={"toolUse": use})
                + _block("Delta", index, delta={"toolUse": {"input": arguments}})
                + _block("Stop", index)
            )

    def end(self, answer: Answer) -> bytes:
        stop = frame("messageStop", {"stopReason": self.finish_reason(answer)})
        return stop + frame("metadata", _metadata(answer))


def _block(kind: str, index: int, **fields: Json) -> bytes:
    return frame(f"contentBlock{kind}", {"contentBlockIndex": index, **fields})


def _tool_uses(answer: Answer) -> list[Json]:
    return [
        {"toolUseId": f"tooluse_{answer.id}_{index}", "name": call.name, "input": call.arguments}
        for index, call in enumerate(answer.tool_calls)
    ]


def _metadata(answer: Answer) -> Json:
    usage = answer.usage
    counted = {
        "inputTokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "cacheReadInputTokens": usage.cached_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }
    return {**answer.usage_field("usage", counted), "metrics": {"latencyMs": 1}}
