"""Anthropic's Messages API, also as Bedrock and Vertex serve it."""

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

_CALLS: Final = ("tool_use", "server_tool_use", "mcp_tool_use")
_PLAIN_OPTIONS: Final = frozenset(
    {"model", "messages", "system", "max_tokens", "stream", "thinking", "metadata"}
    | {"temperature", "top_p", "top_k", "stop_sequences"}
)
_UNDETERMINED: Final = ("mcp_servers", "container", "thread", "fallbacks", "compaction")
_USAGE_KEYS: Final = (
    *("input_tokens", "output_tokens", "output_tokens_details", "server_tool_use", "iterations"),
    *("cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation"),
    *("service_tier", "speed", "inference_geo"),
)


class Messages(Format):
    name = "anthropic-messages"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        size.content(request.get("messages"))
        if system := request.get("system"):
            size.content(system)
        if not _PLAIN_OPTIONS.issuperset(request):
            _size_options(size, request)
        return size.demand(limit(request.get("max_tokens")))

    def with_cap(self, request: Request, cap: int, provider: str) -> Request:
        return {**request, "max_tokens": cap}

    def read(self, reply: Any) -> Reading:
        body = fields(reply)
        reading = Reading(messages_usage(body.get("usage")), text(body.get("model")))
        reading.request_id = text(body.get("_request_id") or body.get("id"))
        reading.finish_reason = finish_reason(body.get("stop_reason"))
        if error := body.get("error"):
            reading.error = error_object(error)
        content = items(body.get("content"))
        for each in content:
            block = fields(each)
            if block.get("type") in _CALLS:
                reading.tool_calls = with_call(reading.tool_calls, block.get("name"))
        if reading.usage is None:
            reading.output_bytes = output_size(content)
        return reading

    def reader(self, request: Request) -> StreamReader:
        return MessagesReader()


class MessagesReader(StreamReader):
    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, Any] = {}

    def feed(self, chunk: Any) -> int:
        event = fields(chunk)
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = fields(event.get("delta"))
            said = delta.get("text") or delta.get("partial_json") or delta.get("thinking")
            if said and type(said) is str:
                self.output_bytes += len(said) if said.isascii() else utf8_size(said)
                return CONTENT
        elif kind == "content_block_start":
            block = fields(event.get("content_block"))
            if block.get("type") in _CALLS:
                self.tool_calls = with_call(self.tool_calls, block.get("name"))
                return CONTENT
            if said := text(block.get("text") or block.get("thinking") or block.get("data")):
                self.output_bytes += utf8_size(said)
                return CONTENT
        elif kind == "message_start":
            message = fields(event.get("message"))
            self.model = text(message.get("model"))
            self.request_id = text(message.get("id"))
            self._update(fields(message.get("usage")))
        elif kind == "message_delta":
            reason = finish_reason(fields(event.get("delta")).get("stop_reason"))
            self.finish_reason = reason or self.finish_reason
            used = fields(event.get("usage"))
            self.usage_is_final = self._update(used) and used.get("output_tokens") is not None
        elif kind == "message_stop":
            self.ended = True
        elif kind == "error":
            self.error = error_object(event.get("error") or chunk)
        return METADATA

    def _update(self, used: Fields) -> bool:
        """Counts are running totals, and an event leaves out those that it does not know."""
        for key in _USAGE_KEYS:
            if (value := used.get(key)) or (value is not None and key not in self._counts):
                self._counts[key] = value
        usage = messages_usage(self._counts)
        self.usage = usage or self.usage
        return usage is not None


def _size_options(size: Size, request: Request) -> None:
    get = request.get
    if tools := get("tools"):
        size.tools(tools)
    if schema := fields(get("output_config")).get("format") or get("output_format"):
        size.schema(schema)
    if marker := get("cache_control"):
        size.cache(marker)
    if speed := get("speed"):
        size.service_tier(speed)
    if get("inference_geo") == "us":
        size.most.region = "us"
    for fallback in items(get("fallbacks")):
        size.other_model(fields(fallback).get("model"))
    edits = items(fields(get("context_management")).get("edits"))
    compacts = any("compact" in (text(fields(edit).get("type")) or "") for edit in edits)
    if compacts or any(map(get, _UNDETERMINED)):
        size.open_ended = True


def messages_usage(reported: Any) -> Usage | None:
    try:
        used = fields(reported)
        usage = _tokens(used)
        if (tools := used.get("server_tool_use")) is not None:
            usage.web_searches = part(fields(tools).get("web_search_requests"))
        if used.get("speed") == "fast":
            usage.service_tier = "fast"
        elif (tier := used.get("service_tier")) and tier != "standard":
            usage.service_tier = text(tier)
        if used.get("inference_geo") == "us":
            usage.region = "us"
        if iterations := used.get("iterations"):
            usage.extras = _extras(usage, iterations)
    except ODD:
        return None
    return believable(usage) or (usage if usage.extras else None)


def _tokens(used: Fields) -> Usage:
    usage = Usage(count(used.get("input_tokens")), count(used.get("output_tokens")))
    if cached := used.get("cache_read_input_tokens"):
        usage.cached_tokens = count(cached)
        usage.input_tokens += usage.cached_tokens
    if written := used.get("cache_creation_input_tokens"):
        usage.cache_write_tokens = count(written)
        usage.input_tokens += usage.cache_write_tokens
        by_ttl = fields(used.get("cache_creation"))
        usage.long_cache_write_tokens = part(by_ttl.get("ephemeral_1h_input_tokens"))
    if (details := used.get("output_tokens_details")) is not None:
        usage.reasoning_tokens = part(fields(details).get("thinking_tokens"))
    return usage


def _extras(usage: Usage, iterations: Any) -> tuple[tuple[str | None, Usage], ...]:
    """Advisors and compactions are billed, but left out of the reply's own counts."""
    extras = []
    for step in map(fields, items(iterations)):
        if step.get("type") in ("advisor_message", "compaction"):
            extra = _tokens(step)
            extra.service_tier, extra.region = usage.service_tier, usage.region
            extras.append((text(step.get("model")), extra))
    return tuple(extras)


MESSAGES: Final = Messages()
