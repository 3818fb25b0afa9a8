"""The outermost layer: notes a call's parameters and, if asked, its request and reply."""

import logging
from collections.abc import Awaitable, Mapping
from typing import Any

from resilience.core.call import Call, Handler
from resilience.history.options import History
from resilience.history.plain import Copier, encodable

log = logging.getLogger("resilience")

MAX_CONTENT = 4_000_000
"""The most bytes stored of one request, and of one reply."""

_SETTINGS = frozenset(
    (
        *("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "n", "seed"),
        *("max_output_tokens", "frequency_penalty", "presence_penalty", "reasoning_effort"),
        *("service_tier", "dimensions", "maxTokens", "topP", "maxOutputTokens", "topK"),
    )
)
_WORDS = ("reasoning_effort", "service_tier")
_GROUPS = frozenset(("config", "generationConfig", "inferenceConfig"))
_WANTED = _SETTINGS | _GROUPS

_TRANSPORT = (
    *("api_", "aws_", "azure_", "vertex_", "extra_headers", "extra_query", "headers", "client"),
    *("base_url", "timeout", "http_options", "litellm_", "self"),
)
"""How the names of options start that say how to send a request, and not what it is."""


class Content:
    """What a call said and heard, on its way to the history. It is never pickled with a record."""

    request: Any = None
    reply: Any = None
    incomplete: str | None = None
    """Why `request` is not enough to make the call again."""
    format = ""
    route = ""
    endpoint = ""
    wants_reply = False
    _provider_streams = False

    def __init__(self) -> None:
        self.streamed: list[str] = []
        self._room = MAX_CONTENT

    def feed(self, chunk: Any, from_function: bool = False) -> None:
        """Keep a chunk's text. It is joined before redaction, as a secret may span chunks."""
        # A decorated generator mostly passes on what the request inside it streams.
        self._provider_streams |= not from_function
        if self.wants_reply and self._room > 0 and from_function != self._provider_streams:
            try:
                text = encodable(_text_of(chunk, 0))
            except Exception:  # A decorated generator may yield anything.
                return
            self._room -= len(text)
            if text:
                self.streamed.append(text if self._room > 0 else "… (the rest was not stored)")

    def __reduce__(self) -> tuple[Any, ...]:
        return Content, ()


class Capture:
    per_request = True
    """It also sees the request that a decorated function makes."""

    def __init__(self, options: History) -> None:
        self._options = options
        self.layer = self._everything if options.prompts or options.replies else _parameters

    async def _everything(self, call: Call, call_next: Handler) -> Any:
        content = call.record.content = call.record.content or Content()
        content.wants_reply |= self._options.replies
        # The first request inside a decorated function says more than the function's arguments.
        if self._options.prompts and content.route in ("", "function"):
            _note_request(content, call)
        reply = await _parameters(call, call_next)
        if self._options.replies and not call.record.streaming and content.reply is None:
            _note_reply(content, call, reply)
        return reply


def _parameters(call: Call, call_next: Handler) -> Awaitable[Any]:
    if names := _WANTED.intersection(call.request):
        call.record.parameters = _settings(call.request, names)
    return call_next(call)


def _settings(request: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        value = request[name]
        kind = type(value)
        if kind is int or kind is float or (kind is str and name in _WORDS and len(value) <= 16):
            found[name] = value
        elif name in _GROUPS:
            group = value if kind is dict else getattr(value, "__dict__", {})
            found |= _settings(group, _SETTINGS.intersection(group))
    return found


def _note_request(content: Content, call: Call) -> None:
    content.format, content.endpoint = call.route.format.name, call.route.endpoint
    content.route = "function" if call.route.user_code else type(call.route).__name__
    copier = Copier(MAX_CONTENT)
    try:
        content.request = copier.copy(_without_transport(call.request))
    except OverflowError:
        content.incomplete = f"its request was over {MAX_CONTENT:,} bytes, or nested too deep"
    except Exception as error:
        content.incomplete = f"reading its request raised {type(error).__name__}"
    else:
        content.incomplete = "its request held objects that are not data" if copier.lossy else None


def _without_transport(request: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in request.items() if not name.startswith(_TRANSPORT)}
    if (config := kept.get("config")) is not None:  # where google-genai keeps its headers
        fields = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
        kept["config"] = {k: v for k, v in _without_transport(fields).items() if v is not None}
    return kept


def _note_reply(content: Content, call: Call, reply: Any) -> None:
    try:
        dumped = call.route.dump(call, reply)
        content.reply = Copier(MAX_CONTENT).copy(reply if dumped is None else dumped)
    except OverflowError:
        content.reply = {"not_stored": f"over {MAX_CONTENT:,} bytes, or nested too deep"}
    except Exception as error:
        log.warning("A reply was not stored: reading it raised %s.", type(error).__name__)


_TEXT_PATHS = (
    *("choices", "candidates", "contentBlockDelta", "delta", "content", "parts", "text"),
    *("tool_calls", "function", "arguments", "partial_json", "toolUse", "input"),
)


def _text_of(value: Any, depth: int) -> str:
    """The text or tool arguments in any provider's chunk."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(_text_of(item, depth + 1) for item in value)
    if value is None or depth > 8:
        return ""
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if str(fields.get("type")).endswith(".done"):  # These repeat what the deltas said.
        return ""
    return "".join(_text_of(fields[name], depth + 1) for name in _TEXT_PATHS if name in fields)
