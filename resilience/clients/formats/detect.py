"""For functions that we cannot see into: reads arguments by name, and results by shape."""

import json
from collections.abc import Callable
from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.anthropic_messages import MESSAGES, messages_usage
from resilience.clients.formats.bedrock_converse import CONVERSE, converse_usage
from resilience.clients.formats.embeddings import embedding_usage
from resilience.clients.formats.gemini import GEMINI
from resilience.clients.formats.gemini_usage import gemini_usage
from resilience.clients.formats.langchain_messages import LangChainReader, langchain_usage
from resilience.clients.formats.openai_chat import CHAT, ChatReader
from resilience.clients.formats.openai_responses import RESPONSES, responses_usage
from resilience.clients.formats.openai_usage import chat_usage
from resilience.clients.formats.sizing import Size
from resilience.clients.formats.values import (
    Fields,
    error_object,
    fields,
    items,
    limit,
    text,
    utf8_size,
)
from resilience.clients.rejections import request_id
from resilience.core.format import (
    CONTENT,
    METADATA,
    Demand,
    Format,
    Reading,
    Request,
    StreamReader,
)

_PROMPTS: Final = ("messages", "prompt", "input", "contents")
_CAPS: Final = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ANTHROPIC_EVENTS: Final = (
    *("message_start", "message_delta", "message_stop"),
    *("content_block_start", "content_block_delta", "content_block_stop"),
)
_BEDROCK_EVENTS: Final = ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop")
_USAGE_BY_KEY: Final[dict[str, Callable[[Any], Usage | None]]] = {
    "completion_tokens": chat_usage,
    "prompt_tokens": embedding_usage,
    "input_tokens_details": responses_usage,
    "input_token_details": langchain_usage,
    "input_tokens": messages_usage,
    "inputTokens": converse_usage,
    "promptTokenCount": gemini_usage,
    "prompt_token_count": gemini_usage,
}
_NO_REPLY: Final = (type(None), bool, int, float, list, tuple)


def read_any(value: Any) -> Reading:
    """What a reply, a chunk or a usage of any known provider says. Empty for anything else."""
    if isinstance(value, (str, bytes, bytearray)):
        return _read_text(value)
    if type(value) in _NO_REPLY:
        return Reading()
    if isinstance(value, Usage):
        return Reading(value)
    try:
        return _read_object(value)
    except Exception:  # the user's own object, whose attributes may do anything
        return Reading()


def _read_object(value: Any) -> Reading:
    body = fields(value)
    if wire := _format_of(body):
        return wire.read(value)
    if reader := _reader_of(body):
        reader.feed(value)
        return reader
    if isinstance(status := body.get("status_code"), int):  # requests and httpx
        return _read_http(status, body.get("_content"), body.get("headers"))
    if type(value).__name__ == "ClientResponse":  # aiohttp
        return _read_http(value.status, value._body, value.headers)
    # Ollama's own API, then a reply of which only the usage is known, then a bare usage.
    if body.get("eval_count") is not None:
        used = {
            "input_tokens": body.get("prompt_eval_count"),
            "output_tokens": body.get("eval_count"),
        }
        return Reading(messages_usage(used), text(body.get("model")))
    usage = _bare_usage(fields(body.get("usage"))) or _bare_usage(body)
    if usage is None:
        return Reading()
    usage.service_tier = usage.service_tier or text(body.get("service_tier"))
    return Reading(usage, text(body.get("model")))


def _format_of(body: Fields) -> Format | None:
    """The format of a whole reply."""
    get = body.get
    if choices := items(get("choices")):
        first = fields(choices[0])
        is_reply = first.get("message") is not None or first.get("text") is not None
        return CHAT if is_reply and first.get("delta") is None else None
    if get("object") == "chat.completion":
        return CHAT
    if get("object") == "response":
        return RESPONSES
    if get("type") == "message" and get("role") == "assistant":
        return MESSAGES
    if get("stopReason") and get("output"):
        return CONVERSE
    return None


def _reader_of(body: Fields) -> StreamReader | None:
    """A reader for the stream that this is a chunk of."""
    get = body.get
    choices = items(get("choices"))
    first = fields(choices[0] if choices else None)
    if (
        get("object") in ("chat.completion.chunk", "text_completion")
        or first.get("delta") is not None
    ):
        return ChatReader()
    kind = text(get("type")) or ""
    if kind in _ANTHROPIC_EVENTS:
        return MESSAGES.reader({})
    if kind.startswith("response."):
        return RESPONSES.reader({})
    if kind in ("ai", "AIMessageChunk") or fields(get("usage_metadata")).get("input_tokens"):
        return LangChainReader()
    if get("usage_metadata") or get("usageMetadata") or _has_parts(get("candidates")):
        return GEMINI.reader({})
    if any(map(get, _BEDROCK_EVENTS)) or fields(fields(get("metadata")).get("usage")).get(
        "totalTokens"
    ):
        return CONVERSE.reader({})
    return None


def _has_parts(candidates: Any) -> bool:
    return any(fields(fields(each).get("content")).get("parts") for each in items(candidates)[:1])


def _bare_usage(used: Fields) -> Usage | None:
    return next(
        (read(used) for key, read in _USAGE_BY_KEY.items() if used.get(key) is not None), None
    )


def _read_http(status: int, content: Any, headers: Any) -> Reading:
    """`content` is what was read already: asking for it would use up a body that still streams."""
    if not isinstance(content, bytes):
        return Reading()
    reading = _read_text(content)
    if reading.usage is None and status == 200:
        error = fields(_decoded(content)).get("error") if b'"error"' in content else None
        reading.error = error_object(error) if error else None
    reading.request_id = request_id(headers or {}) or reading.request_id
    return reading


def _read_text(raw: str | bytes | bytearray) -> Reading:
    """JSON, or a whole stream of server-sent events."""
    start = raw[:32].lstrip()
    start = start if isinstance(start, str) else start.decode("latin-1")
    if start.startswith("{"):
        has_counts = "oken" in raw if isinstance(raw, str) else b"oken" in raw
        return read_any(_decoded(raw)) if has_counts else Reading()
    if start.startswith(("data:", "event:", ": ")):
        reader = AnyReader()
        for line in (raw.encode(errors="replace") if isinstance(raw, str) else raw).splitlines():
            if line.startswith(b"data:") and (event := _decoded(line[5:])):
                reader.feed(event)
        return reader if reader.usage_is_final else Reading()
    return Reading()


def _decoded(raw: str | bytes | bytearray) -> Any:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class AnyReader(StreamReader):
    """Whatever a generator yields is content, until a chunk shows a format that we know."""

    ended = True
    _reader: StreamReader | None = None
    _earlier: Usage | None = None

    def feed(self, chunk: Any) -> int:
        if isinstance(chunk, (str, bytes)):
            self.output_bytes += utf8_size(chunk) if isinstance(chunk, str) else len(chunk)
            return CONTENT if chunk else METADATA
        try:
            return self._feed_object(chunk)
        except Exception:  # the user's own object, whose attributes may do anything
            return CONTENT

    def _feed_object(self, chunk: Any) -> int:
        reader = self._reader
        # A generator may yield several streams, one after another, and whole replies too.
        if reader is None or (reader.ended and reader.usage_is_final):
            following = _reader_of(fields(chunk))
            if following is None:
                if (reading := read_any(chunk)).usage is not None:
                    self._earlier = self.usage
                    self._take(reading, final=True)
                return CONTENT
            if reader is None or _starts_stream(reader, following, chunk):
                self._earlier = self.usage
                reader = self._reader = following
        seen = reader.output_bytes
        kind = reader.feed(chunk)
        self.output_bytes += reader.output_bytes - seen
        self.ended = reader.ended
        self._take(reader, reader.usage_is_final)
        return kind

    def _take(self, reading: Reading, final: bool) -> None:
        usage, earlier = reading.usage, self._earlier
        self.usage = earlier + usage if earlier and usage else usage or earlier
        self.usage_is_final = final
        self.model = reading.model
        self.finish_reason = reading.finish_reason
        self.tool_calls = reading.tool_calls
        self.request_id = reading.request_id
        self.error = reading.error


def _starts_stream(finished: StreamReader, fresh: StreamReader, chunk: Any) -> bool:
    """False for a last word of the finished stream, such as its usage repeated."""
    if type(fresh) is not type(finished):
        return True
    if isinstance(fresh, LangChainReader):  # it adds up by itself
        return False
    probe = type(fresh)()
    probe.feed(chunk)
    if probe.request_id and probe.request_id != finished.request_id:
        return True
    return not (probe.usage_is_final or probe.request_id)


class Arguments(Format):
    """A request is the function's arguments, by name."""

    name = "function"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        prompts = [value for name in _PROMPTS if (value := request.get(name)) is not None]
        size.content(prompts)
        if (system := request.get("system")) is not None:
            size.content(system)
        if tools := request.get("tools"):
            size.tools(tools)
        size.open_ended |= not prompts
        caps = [cap for name in _CAPS if (cap := limit(request.get(name))) is not None]
        return size.demand(max(caps, default=None), limit(request.get("n")))

    def with_cap(self, request: Request, cap: int, provider: str) -> Request | None:
        unset = (name for name in _CAPS if name in request and request[name] is None)
        return next(({**request, name: cap} for name in unset), None)

    def read(self, reply: Any) -> Reading:
        return read_any(reply)

    def reader(self, request: Request) -> StreamReader:
        return AnyReader()


ANY: Final = Arguments()
