"""OpenAI's chat and legacy completions APIs, as litellm and compatible servers speak them too."""

from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.families import family_of
from resilience.clients.formats.finish import finish_reason
from resilience.clients.formats.openai_usage import chat_usage, stated_cost
from resilience.clients.formats.sizing import Size, output_size
from resilience.clients.formats.values import (
    ODD,
    Fields,
    error_object,
    fields,
    items,
    limit,
    text,
    utf8_size,
    with_call,
)
from resilience.core.format import (
    CONTENT,
    HIDDEN,
    METADATA,
    Demand,
    Format,
    Reading,
    Request,
    StreamReader,
)

_PLAIN_OPTIONS: Final = frozenset(
    {"model", "messages", "max_tokens", "max_completion_tokens", "n", "stream", "stream_options"}
    | {"temperature", "top_p", "stop", "seed", "user", "metadata", "timeout", "reasoning_effort"}
)
GUESSED: Final = "usage_guessed"
"""In a litellm chunk's hidden parameters: its usage is not the provider's."""
_NEWS: Final = frozenset({"error", "x_groq"})
_OPAQUE_OUTPUT: Final = ("audio", "images", "reasoning_details", "thinking_blocks")


class Chat(Format):
    name = "openai-chat"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        size.content(request.get("messages"))
        if not _PLAIN_OPTIONS.issuperset(request):
            _size_options(size, request)
        if model.endswith(":online"):
            size.searches(None)
        cap = limit(request.get("max_completion_tokens"))
        if (older := request.get("max_tokens")) is not None and (older := limit(older)) is not None:
            cap = max(cap or 0, older)  # a server may know only one of the two
        return size.demand(cap, limit(request.get("n")))

    def with_cap(self, request: Request, cap: int, provider: str) -> Request:
        # OpenAI's reasoning models refuse the older name, and most other servers know no other.
        newer = provider in ("openai", "azure") or (
            provider != "openrouter" and family_of(str(request.get("model"))).openai
        )
        return {**request, "max_completion_tokens" if newer else "max_tokens": cap}

    def for_stream(self, request: Request, provider: str) -> Request:
        # Mistral sends usage unasked and may refuse the option, but litellm needs it.
        unasked = provider == "mistral" and "/" not in str(request.get("model"))
        if unasked or _asks_for_usage(request):
            return request
        options = request.get("stream_options") or {}
        return {**request, "stream_options": {**options, "include_usage": True}}

    def read(self, reply: Any) -> Reading:
        body = fields(reply)
        model = text(body.get("model"))
        reading = Reading(_usage(body, body.get("usage"), model), model)
        reading.request_id = text(body.get("_request_id") or body.get("id"))
        if error := body.get("error"):
            reading.error = error_object(error)
        choices = items(body.get("choices"))
        for each in choices:
            choice = fields(each)
            _note_finish(reading, choice)
            message = fields(choice.get("message"))
            if message.get("tool_calls") or message.get("function_call"):
                _note_calls(reading, message)
        if reading.usage is None:
            reading.output_bytes = output_size(choices)
        return reading

    def reader(self, request: Request) -> StreamReader:
        return ChatReader(limit(request.get("n")) or 1, hide_usage=not _asks_for_usage(request))


class Completions(Chat):
    name = "openai-completions"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        prompts = size.prompts(request.get("prompt"))
        size.content(request.get("suffix") or "")
        cap = limit(request.get("max_tokens"))
        if "max_tokens" not in request and (provider in ("openai", "azure") or size.family.openai):
            cap = 16  # the API's default, which a cap of ours would raise
        each = max(limit(request.get("n")) or 1, limit(request.get("best_of")) or 1)
        return size.demand(cap, prompts * each)

    def with_cap(self, request: Request, cap: int, provider: str) -> Request:
        return {**request, "max_tokens": cap}


class ChatReader(StreamReader):
    def __init__(self, choices: int = 1, *, hide_usage: bool = False) -> None:
        super().__init__()
        self._unfinished = choices
        self._hide_usage = hide_usage

    def feed(self, chunk: Any) -> int:
        try:  # Nearly every chunk is an SDK's object that holds one piece of text and no more.
            body = chunk.__dict__
            (only,) = body["choices"]
            first = only.__dict__
            delta = first["delta"].__dict__
            said = delta["content"]
            if (
                type(said) is str
                and said
                and self.output_bytes
                and not (first["finish_reason"] or delta["tool_calls"] or body["usage"])
                and (not (extra := chunk.__pydantic_extra__) or _NEWS.isdisjoint(extra))
            ):
                self.output_bytes += len(said) if said.isascii() else utf8_size(said)
                self.usage_is_final = False
                return CONTENT
        except ODD:
            pass
        return self._feed(chunk)

    def _feed(self, chunk: Any) -> int:
        body = fields(chunk)
        if self.model is None:
            self.model = text(body.get("model"))
            self.request_id = text(body.get("id"))
        kind = METADATA
        blank = True
        try:
            for each in body.get("choices") or ():
                choice = fields(each)
                delta = fields(choice.get("delta"))
                said = delta.get("content")
                if said and type(said) is str and not delta.get("tool_calls"):
                    self.output_bytes += len(said) if said.isascii() else utf8_size(said)
                    kind = CONTENT
                elif self._other_output(choice, delta):
                    kind = CONTENT
                if choice.get("finish_reason"):
                    _note_finish(self, choice)
                    self._unfinished -= 1
                    self.ended = self._unfinished <= 0
                    blank = False
                elif said is not None:
                    blank = False
        except ODD:
            blank = False
        if kind == CONTENT:
            self.usage_is_final = False
        if error := body.get("error"):
            self.error = error_object(error)
            return kind
        reported = body.get("usage")
        if reported is None:
            if (groq := body.get("x_groq")) is None:
                return kind
            reported, blank = fields(groq).get("usage"), False
        if usage := _usage(body, reported, self.model):
            self.usage = usage
            hidden = fields(getattr(chunk, "_hidden_params", None))
            # litellm puts its own reckoning in a stream's usage, and the provider's beside it.
            if usage.cost is None and (cost := hidden.get("upstream_usage_cost")):
                usage.cost = stated_cost(None, {"cost": cost})
            is_last = self.ended or not body.get("choices")
            self.usage_is_final = is_last and not hidden.get(GUESSED)
        is_ours = self._hide_usage and blank and (self.ended or not body.get("choices"))
        return HIDDEN if is_ours and kind == METADATA else kind

    def _other_output(self, choice: Fields, delta: Fields) -> bool:
        get = delta.get
        said = get("content") or get("reasoning") or get("reasoning_content")
        if said := said or get("refusal") or choice.get("text"):
            self.output_bytes += utf8_size(said) if type(said) is str else output_size(said)
        if get("tool_calls") or get("function_call"):
            self.output_bytes += _note_calls(self, delta)
            return True
        return bool(said) or any(map(get, _OPAQUE_OUTPUT))


def _size_options(size: Size, request: Request) -> None:
    get = request.get
    if tools := get("tools") or get("functions"):
        size.tools(tools)
    if schema := get("response_format"):
        size.schema(schema)
    for key in ("prediction", "documents", "system"):
        if value := get(key):
            size.content(value)
    if marker := get("cache_control") or get("prompt_cache_options"):
        size.cache(marker)
    for point in items(get("cache_control_injection_points")):  # litellm's
        size.cache(fields(point).get("control"))
    if tier := get("speed") if get("speed") == "fast" else get("service_tier"):
        size.service_tier(tier)
    if get("inference_geo") == "us":
        size.most.region = "us"
    if modalities := get("modalities"):
        size.output_modalities(modalities)
    if isinstance(get("web_search_options"), dict) or get("search_parameters"):
        size.searches(None)
    for model in items(get("models")):  # OpenRouter's fallbacks
        size.other_model(model)
    if get("plugins") or get("data_sources") or get("mcp_servers"):
        size.open_ended = True


def _asks_for_usage(request: Request) -> bool:
    return bool(fields(request.get("stream_options")).get("include_usage"))


def _usage(body: Fields, reported: Any, model: str | None) -> Usage | None:
    usage = chat_usage(reported, body.get("service_tier"))
    if usage and model and "-search-" in model:  # each call searches, and no count says so
        usage.web_searches = usage.web_searches or 1
    return usage


def _note_finish(reading: Reading, choice: Fields) -> None:
    reason = choice.get("finish_reason")
    if not isinstance(reason, str):
        return
    # One choice that was cut short makes the whole reply so.
    if reading.finish_reason is None or reason == "length":
        reading.finish_reason = finish_reason(reason)
    if reason == "error":
        reading.error = error_object(choice.get("error") or "the provider ended with an error")


def _note_calls(reading: Reading, message: Fields) -> int:
    """Note the names of the tools called, and give the size of their arguments."""
    size = 0
    for each in items(message.get("tool_calls")) or [{"function": message.get("function_call")}]:
        call = fields(each)
        function = fields(call.get("function") or call.get("custom"))
        reading.tool_calls = with_call(reading.tool_calls, function.get("name"))
        size += utf8_size(text(function.get("arguments") or function.get("input")) or "")
    return size


CHAT: Final = Chat()
COMPLETIONS: Final = Completions()
