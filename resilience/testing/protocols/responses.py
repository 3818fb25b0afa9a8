"""OpenAI's Responses API."""

import json
from collections.abc import Iterator
from typing import Any

from resilience.testing.answer import Answer
from resilience.testing.protocols.base import Fault, Json, sse
from resilience.testing.protocols.openai import CREATED, OpenAIProtocol, input_details

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class Responses(OpenAIProtocol):
    def output_cap(self, body: Json) -> int | None:
        return body.get("max_output_tokens")

    def whole(self, answer: Answer) -> Json:
        usage = answer.usage
        counted = {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": input_details(answer),
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        output = ([_message(answer)] if answer.pieces else []) + _calls(answer)
        response = _started(answer) | {"status": "completed", "output": output}
        if answer.finish_reason not in ("stop", "tool_calls"):
            reason = _INCOMPLETE.get(answer.finish_reason, answer.finish_reason)
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response | answer.usage_field("usage", counted)

    def start(self, answer: Answer) -> bytes:
        response = _started(answer)
        return b"".join(
            _event(answer, name, response=response) for name in ("created", "in_progress")
        )

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        yield from _text_chunks(answer)
        for index, call in enumerate(_calls(answer), start=1 if answer.pieces else 0):
            begun = call | {"arguments": "", "status": "in_progress"}
            place = {"item_id": call["id"], "output_index": index}
            done = {"name": call["name"], "arguments": call["arguments"]}
            yield (
                _event(answer, "output_item.added", output_index=index, item=begun)
                + _event(answer, "function_call_arguments.delta", delta=call["arguments"], **place)
                + _event(answer, "function_call_arguments.done", **done, **place)
                + _event(answer, "output_item.done", output_index=index, item=call)
            )

    def end(self, answer: Answer) -> bytes:
        response = self.whole(answer)
        return _event(answer, response["status"], response=response)

    def error_event(self, fault: Fault) -> bytes:
        """The flat form, which the SDK hands to the caller as an event and does not raise."""
        error = self.error(fault)["error"]
        code = error["code"] or error["type"]
        return sse({**error, "type": "error", "code": code, "sequence_number": 0}, "error")


def _text_chunks(answer: Answer) -> Iterator[bytes]:
    message = _message(answer)
    part = message["content"][0]
    place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    for number, piece in enumerate(answer.pieces, start=1):
        events = b""
        if number == 1:
            begun = message | {"content": [], "status": "in_progress"}
            events += _event(answer, "output_item.added", output_index=0, item=begun)
            events += _event(answer, "content_part.added", part=part | {"text": ""}, **place)
        events += _event(answer, "output_text.delta", delta=piece, logprobs=[], **place)
        if number == len(answer.pieces):
            events += _event(answer, "output_text.done", text=part["text"], logprobs=[], **place)
            events += _event(answer, "content_part.done", part=part, **place)
            events += _event(answer, "output_item.done", output_index=0, item=message)
        yield events


def _event(answer: Answer, kind: str, /, **fields: Any) -> bytes:
    name = f"response.{kind}"
    return sse({"type": name, "sequence_number": next(answer.event_numbers), **fields}, name)


def _started(answer: Answer) -> Json:
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": CREATED,
        "model": answer.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _message(answer: Answer) -> Json:
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": answer.text, "annotations": []}],
    }


def _calls(answer: Answer) -> list[Json]:
    return [
        {
            "id": f"fc_{answer.id}_{index}",
            "call_id": f"call_{answer.id}_{index}",
            "type": "function_call",
            "status": "completed",
            "name": call.name,
            "arguments": json.dumps(call.arguments),
        }
        for index, call in enumerate(answer.tool_calls)
    ]
