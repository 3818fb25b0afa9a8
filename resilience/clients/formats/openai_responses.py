"""OpenAI's Responses API."""

from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.finish import finish_reason
from resilience.clients.formats.openai_usage import stated_cost
from resilience.clients.formats.sizing import Size, output_size
from resilience.clients.formats.values import (
    MAX_TOOL_CALLS,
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
    FinishReason,
    Format,
    Reading,
    Request,
    StreamReader,
)

_CALLS_FOR_THE_CALLER: Final = frozenset(
    {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call"}
)
_PLAIN_OPTIONS: Final = frozenset(
    {"model", "input", "instructions", "max_output_tokens", "stream", "reasoning", "store"}
    | {"temperature", "top_p", "metadata", "include"}
)
_STORED: Final = ("previous_response_id", "conversation", "prompt", "context_management")
_TEXT_EVENTS: Final = frozenset(
    f"response.{name}.delta"
    for name in (
        *("output_text", "refusal", "reasoning_text", "reasoning_summary_text", "audio.transcript"),
        *("function_call_arguments", "custom_tool_call_input", "mcp_call_arguments"),
        *("code_interpreter_call_code", "shell_call_command"),
    )
)
_LAST_EVENTS: Final = ("response.completed", "response.incomplete", "response.failed")


class Responses(Format):
    name = "openai-responses"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        size.content(request.get("input"))
        if instructions := request.get("instructions"):
            size.content(instructions)
        if not _PLAIN_OPTIONS.issuperset(request):
            _size_options(size, request)
        return size.demand(limit(request.get("max_output_tokens")))

    def with_cap(self, request: Request, cap: int, provider: str) -> Request:
        return {**request, "max_output_tokens": cap}

    def read(self, reply: Any) -> Reading:
        reading = Reading()
        body = fields(reply)
        _read_into(reading, body)
        if reading.usage is None:
            reading.output_bytes = output_size(items(body.get("output")))
        return reading

    def reader(self, request: Request) -> StreamReader:
        return ResponsesReader()


class ResponsesReader(StreamReader):
    def feed(self, chunk: Any) -> int:
        event = fields(chunk)
        kind = event.get("type")
        if not isinstance(kind, str):
            if error := event.get("error"):
                self.error = error_object(error)
        elif kind in _TEXT_EVENTS:
            if (said := event.get("delta")) and type(said) is str:
                self.output_bytes += len(said) if said.isascii() else utf8_size(said)
                return CONTENT
        elif kind == "response.output_item.added":
            item = fields(event.get("item"))
            if (text(item.get("type")) or "").endswith("_call"):
                self.tool_calls = with_call(self.tool_calls, item.get("name"))
                return CONTENT
        elif kind == "response.audio.delta":
            return CONTENT
        elif kind == "response.created":
            response = fields(event.get("response"))
            self.model = text(response.get("model"))
            self.request_id = text(response.get("id"))
        elif kind in _LAST_EVENTS:
            _read_into(self, fields(event.get("response")))
            if kind == "response.failed":
                self.error = self.error or error_object("the response failed")
            self.ended = True
            self.usage_is_final = self.usage is not None
        elif kind == "error":
            self.error = error_object(event.get("error") or chunk)
        return METADATA


def _size_options(size: Size, request: Request) -> None:
    get = request.get
    if tools := get("tools"):
        size.tools(tools)
        if calls := limit(get("max_tool_calls")):
            most = size.most
            most.web_searches = calls if most.web_searches else 0
            most.file_searches = calls if most.file_searches else 0
    if schema := fields(get("text")).get("format") or get("text_format"):
        size.schema(schema)
    if marker := get("prompt_cache_options"):
        size.cache(marker)
    if tier := get("service_tier"):
        size.service_tier(tier)
    if any(map(get, _STORED)):
        size.open_ended = True


def _read_into(reading: Reading, body: Fields) -> None:
    reading.model = text(body.get("model")) or reading.model
    reading.request_id = text(body.get("_request_id") or body.get("id"))
    usage = reading.usage = responses_usage(body.get("usage"), body.get("service_tier"))
    names: tuple[str, ...] = ()
    finish: FinishReason = "stop"
    for each in items(body.get("output")):
        item = fields(each)
        kind = item.get("type")
        if kind == "message" or not isinstance(kind, str) or not kind.endswith("_call"):
            continue
        names = with_call(names, item.get("name") or kind.removesuffix("_call"))
        if kind in _CALLS_FOR_THE_CALLER:
            finish = "tool_calls"
        elif usage and kind == "file_search_call":
            usage.file_searches += 1
        elif usage and kind == "web_search_call":  # opening or reading a page has no fee
            usage.web_searches += fields(item.get("action")).get("type") in ("search", None)
    reading.tool_calls = names or reading.tool_calls
    if usage and (tools := body.get("tool_usage")):
        _add_images(usage, fields(tools).get("image_gen"), body.get("tools"))
        stated = limit(fields(fields(tools).get("web_search")).get("num_requests"))
        usage.web_searches = stated if stated and stated <= MAX_TOOL_CALLS else usage.web_searches
    status = body.get("status")
    if status == "completed":
        reading.finish_reason = finish
    elif status == "incomplete":
        reason = fields(body.get("incomplete_details")).get("reason")
        reading.finish_reason = finish_reason(reason) or "other"
    if (error := body.get("error")) or status == "failed":
        reading.error = error_object(error or "the response failed")


def _add_images(usage: Usage, reported: Any, tools: Any) -> None:
    """The image tool runs a model of its own, whose tokens the reply's usage leaves out."""
    if drawn := responses_usage(reported):
        drawn.output_image_tokens = drawn.output_image_tokens or drawn.output_tokens
        drawing = (t for t in map(fields, items(tools)) if t.get("type") == "image_generation")
        model = next((text(tool.get("model")) for tool in drawing), None)
        usage.extras = ((model or "gpt-image-1", drawn),)


def responses_usage(reported: Any, service_tier: Any = None) -> Usage | None:
    try:
        used = fields(reported)
        usage = Usage(count(used.get("input_tokens")), count(used.get("output_tokens")))
        details = fields(used.get("input_tokens_details"))
        usage.cached_tokens = part(details.get("cached_tokens"))
        if written := details.get("cache_write_tokens"):
            usage.cache_write_tokens = count(written)
            by_ttl = fields(details.get("cache_write_tokens_details"))
            usage.long_cache_write_tokens = part(by_ttl.get("ttl_12h_tokens"))
        if details.get("audio_tokens") or details.get("image_tokens"):
            usage.input_audio_tokens = part(details.get("audio_tokens"))
            usage.input_image_tokens = part(details.get("image_tokens"))
        details = fields(used.get("output_tokens_details"))
        usage.reasoning_tokens = part(details.get("reasoning_tokens"))
        if details.get("audio_tokens") or details.get("image_tokens"):
            usage.output_audio_tokens = part(details.get("audio_tokens"))
            usage.output_image_tokens = part(details.get("image_tokens"))
        if service_tier and service_tier != "default":
            usage.service_tier = text(service_tier)
        usage.cost = stated_cost(reported, used)
    except ODD:
        return None
    return believable(usage)


RESPONSES: Final = Responses()
