"""Amazon Bedrock's Converse API, whose requests, replies and events are plain dictionaries."""

from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.finish import finish_reason
from resilience.clients.formats.sizing import Size, output_size
from resilience.clients.formats.values import (
    ODD,
    Fields,
    believable,
    count,
    error_object,
    fields,
    items,
    limit,
    part,
    text,
    utf8_size,
    with_call,
)
from resilience.core.format import (
    CONTENT,
    METADATA,
    Demand,
    Format,
    Reading,
    Request,
    StreamReader,
)


class Converse(Format):
    name = "bedrock-converse"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        get = request.get
        size = Size(model)
        size.content(get("messages"))
        if system := get("system"):
            size.content(system)
        if tools := fields(get("toolConfig")).get("tools"):
            size.tools(tools)
        if schema := get("outputConfig"):
            size.schema(schema)
        if native := get("additionalModelRequestFields"):
            size.content(native)
            if tools := fields(native).get("tools"):
                size.tools(tools)
        if tier := get("serviceTier"):
            size.service_tier(fields(tier).get("type"))
        if get("promptVariables") or ":prompt/" in model:  # a stored prompt
            size.open_ended = True
        return size.demand(limit(fields(get("inferenceConfig")).get("maxTokens")))

    def with_cap(self, request: Request, cap: int, provider: str) -> Request:
        config = request.get("inferenceConfig") or {}
        return {**request, "inferenceConfig": {**config, "maxTokens": cap}}

    def read(self, reply: Any) -> Reading:
        body = fields(reply)
        reading = Reading(request_id=text(fields(body.get("ResponseMetadata")).get("RequestId")))
        reading.finish_reason = finish_reason(body.get("stopReason"))
        _note_usage(reading, body)
        content = items(fields(fields(body.get("output")).get("message")).get("content"))
        for block in content:
            if call := fields(block).get("toolUse"):
                reading.tool_calls = with_call(reading.tool_calls, fields(call).get("name"))
        if reading.usage is None:
            reading.output_bytes = output_size(content)
        return reading

    def reader(self, request: Request) -> StreamReader:
        return ConverseReader()


class ConverseReader(StreamReader):
    def feed(self, chunk: Any) -> int:
        event = fields(chunk)
        if body := event.get("contentBlockDelta"):
            delta = fields(fields(body).get("delta"))
            said = (
                delta.get("text")
                or fields(delta.get("toolUse")).get("input")
                or fields(delta.get("reasoningContent")).get("text")
            )
            if said and type(said) is str:
                self.output_bytes += len(said) if said.isascii() else utf8_size(said)
                return CONTENT
        elif body := event.get("contentBlockStart"):
            if call := fields(fields(body).get("start")).get("toolUse"):
                self.tool_calls = with_call(self.tool_calls, fields(call).get("name"))
                return CONTENT
        elif (body := event.get("messageStop")) is not None:
            self.finish_reason = finish_reason(fields(body).get("stopReason")) or "other"
        elif (body := event.get("metadata")) is not None:
            _note_usage(self, fields(body))
            self.usage_is_final = self.usage is not None
            self.ended = self.finish_reason is not None
        elif isinstance(chunk, dict):
            for name, body in chunk.items():
                if str(name).endswith("Exception"):
                    self.error = {"code": name, **error_object(body)}
        return METADATA


def _note_usage(reading: Reading, body: Fields) -> None:
    used = fields(body.get("usage"))
    reading.usage = usage = converse_usage(used)
    if usage is None:
        if reading.finish_reason == "content_filter" and used.get("totalTokens") == 0:
            reading.usage = Usage()  # a guardrail stopped the prompt before the model saw it
    elif tier := body.get("serviceTier"):
        usage.service_tier = text(fields(tier).get("type"))
    if trace := body.get("trace"):
        reading.model = text(fields(fields(trace).get("promptRouter")).get("invokedModelId"))


def converse_usage(reported: Any) -> Usage | None:
    try:
        used = fields(reported)
        cached = part(used.get("cacheReadInputTokens"))
        written = part(used.get("cacheWriteInputTokens"))
        total = count(used.get("inputTokens")) + cached + written
        usage = Usage(total, count(used.get("outputTokens")), cached, written)
        for detail in map(fields, items(used.get("cacheDetails"))):
            if detail.get("ttl") == "1h":
                usage.long_cache_write_tokens += part(detail.get("inputTokens"))
    except ODD:
        return None
    return believable(usage)


CONVERSE: Final = Converse()
