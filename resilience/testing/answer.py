"""What the model says to one request: a scripted reply, cut to the request's output cap."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from budgets.usage import Usage
from resilience.testing.reply import Reply, ToolCall
from resilience.testing.request import Request

_GREETING = "Hello from the fake provider."


@dataclass(slots=True, kw_only=True)
class Answer:
    id: str
    request: Request
    reply: Reply
    pieces: list[str]
    tool_calls: Sequence[ToolCall]
    finish_reason: str
    usage: Usage
    event_numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def model(self) -> str | None:
        return self.reply.model or self.request.model

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def usage_field(self, name: str, counted: dict[str, Any]) -> dict[str, Any]:
        """`{name: counted}`, unless the script gives its own usage object or none."""
        scripted = self.reply.usage
        if isinstance(scripted, Mapping):
            return {name: dict(scripted)}
        return {name: counted} if scripted else {}


def compose(id: str, request: Request, reply: Reply, cap: int | None) -> Answer:
    pieces, tool_calls = _split(reply), reply.tool_calls
    finish_reason = reply.finish_reason or ("tool_calls" if tool_calls else "stop")
    output = reply.output_tokens
    if output is None:
        output = len(pieces) + len(tool_calls) + reply.reasoning_tokens
    if cap is not None and 0 <= cap < output:
        pieces = pieces[: max(1, len(pieces) * cap // output)]
        tool_calls, finish_reason, output = (), "length", cap
    usage = Usage(
        input_tokens=reply.input_tokens,
        output_tokens=output,
        cached_tokens=reply.cached_tokens,
        cache_write_tokens=reply.cache_write_tokens,
        reasoning_tokens=min(reply.reasoning_tokens, output),
    )
    return Answer(
        id=id,
        request=request,
        reply=reply,
        pieces=pieces,
        tool_calls=tool_calls,
        finish_reason=finish_reason,
        usage=usage,
    )


def _split(reply: Reply) -> list[str]:
    text, count = reply.text, reply.chunks
    if text is None:
        if count is not None:
            return [f"word{number} " for number in range(count)]
        text = "" if reply.tool_calls else _GREETING
    if count is None:
        return re.findall(r"\S+\s*|\s+", text)
    edges = [len(text) * number // max(count, 1) for number in range(count + 1)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]
