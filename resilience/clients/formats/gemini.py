"""Google's generateContent API: google-genai's arguments and objects, or the REST JSON."""

from collections.abc import Mapping, Sequence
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
    FinishReason,
    Format,
    Reading,
    Request,
    StreamReader,
)

_OPAQUE_OUTPUT: Final = (
    *("inline_data", "executable_code", "code_execution_result", "tool_call"),
    *("inlineData", "executableCode", "codeExecutionResult", "toolCall"),
)


class _Names(dict[str, str]):
    """The REST spelling of the SDK's field names."""

    def __missing__(self, name: str) -> str:
        first, *rest = name.split("_")
        self[name] = first + "".join(map(str.capitalize, rest))
        return self[name]


_CAMEL: Final = _Names()


def _get(body: Fields, name: str) -> Any:
    return body.get(name) or body.get(_CAMEL[name])


class Gemini(Format):
    name = "gemini"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        size.content(request.get("contents"))
        # The SDK has one config. REST keeps the generation's options apart from the others.
        options = fields(request.get("config")) or request
        config = fields(_get(request, "generation_config")) or options
        if system := _get(options, "system_instruction"):
            size.content(system)
        if tools := options.get("tools"):
            size.tools(tools)
        if schema := _get(config, "response_schema") or _get(config, "response_json_schema"):
            size.schema(schema)
        if tier := _get(options, "service_tier"):
            size.service_tier(tier)
        if modalities := _get(config, "response_modalities"):
            size.output_modalities(modalities)
        elif "-image" in model:
            size.most.output_image_tokens = 1
        if _get(options, "cached_content"):
            size.open_ended = True
        cap = limit(_get(config, "max_output_tokens"))
        return size.demand(cap, limit(_get(config, "candidate_count")))

    def with_cap(self, request: Request, cap: int, provider: str) -> Request:
        key = next(
            (key for key in ("config", "generationConfig", "generation_config") if key in request),
            "config" if "model" in request else "generationConfig",
        )
        config = request.get(key) or {}
        if not isinstance(config, Mapping):
            return {**request, key: config.model_copy(update={"max_output_tokens": cap})}
        name = "maxOutputTokens" if key == "generationConfig" else "max_output_tokens"
        return {**request, key: {**config, name: cap}}

    def read(self, reply: Any) -> Reading:
        reader = GeminiReader()
        reader.feed(reply)
        return reader

    def reader(self, request: Request) -> StreamReader:
        return GeminiReader()


class GeminiReader(StreamReader):
    """A reply and a stream's chunk have one shape."""

    _counts: Any = None
    _searches = 0

    def feed(self, chunk: Any) -> int:
        body = fields(chunk)
        if self.model is None:
            self.model = text(_get(body, "model_version"))
            self.request_id = text(_get(body, "response_id"))
        kind = METADATA
        for each in items(body.get("candidates")):
            candidate = fields(each)
            for piece in items(fields(candidate.get("content")).get("parts")):
                kind |= self._feed_part(fields(piece))
            if grounding := candidate.get("grounding_metadata") or candidate.get(
                "groundingMetadata"
            ):
                self._note_searches(items(_get(fields(grounding), "web_search_queries")))
            if reason := candidate.get("finish_reason") or candidate.get("finishReason"):
                self._finish(finish_reason(reason) or "other")
        if kind == METADATA:
            if _get(fields(_get(body, "prompt_feedback")), "block_reason"):
                self._finish("content_filter")
            if error := body.get("error"):
                self.error = error_object(error)
        self._note_usage(body.get("usage_metadata") or body.get("usageMetadata"))
        return kind

    def _feed_part(self, piece: Fields) -> int:
        if (said := piece.get("text")) and type(said) is str:
            self.output_bytes += len(said) if said.isascii() else utf8_size(said)
            return CONTENT
        if call := fields(_get(piece, "function_call")):
            self.tool_calls = with_call(self.tool_calls, call.get("name"))
            self.output_bytes += output_size(call.get("args"))
            return CONTENT
        return CONTENT if any(map(piece.get, _OPAQUE_OUTPUT)) else METADATA

    def _finish(self, reason: FinishReason) -> None:
        self.ended = True
        if self.finish_reason != "length":
            self.finish_reason = "tool_calls" if reason == "stop" and self.tool_calls else reason

    def _note_searches(self, queries: Sequence[Any]) -> None:
        """Gemini 2 and older bill a prompt that searched, and later models each query."""
        per_prompt = (self.model or "").removeprefix("models/").startswith(("gemini-1", "gemini-2"))
        searches = len({query for query in map(text, queries) if query})
        self._searches = max(self._searches, min(searches, 1) if per_prompt else searches)

    def _note_usage(self, reported: Any) -> None:
        """Counts are running totals, of which a chunk may leave some out."""
        if reported is not None:
            used = fields(reported)
            if self._counts is None or not isinstance(used, Mapping):
                self._counts = used
            elif isinstance(self._counts, Mapping):
                self._counts = {**self._counts, **{k: v for k, v in used.items() if v}}
        if self._counts is not None and (self.ended or self.usage is None):
            usage = gemini_usage(self._counts)
            if usage:
                usage.web_searches = self._searches
            self.usage = usage or self.usage
            if self.ended and reported is not None:
                self.usage_is_final = usage is not None


def gemini_usage(reported: Any) -> Usage | None:
    try:
        used = fields(reported)
        thoughts = part(_get(used, "thoughts_token_count"))
        usage = Usage(
            count(_get(used, "prompt_token_count"))
            + part(_get(used, "tool_use_prompt_token_count")),
            part(_get(used, "candidates_token_count")) + thoughts,
            part(_get(used, "cached_content_token_count")),
            reasoning_tokens=thoughts,
        )
        for name, modalities in _MODALITIES.items():
            for detail in map(fields, items(_get(used, name))):
                if field := modalities.get(detail.get("modality")):
                    setattr(usage, field, getattr(usage, field) + part(_get(detail, "token_count")))
        if tier := text(_get(used, "service_tier") or _get(used, "traffic_type")):
            tier = tier.lower().removeprefix("on_demand").strip("_")
            usage.service_tier = tier if tier not in ("", "standard") else None
    except ODD:
        return None
    return believable(usage)


_INPUT: Final[dict[Any, str]] = {
    "AUDIO": "input_audio_tokens",
    "IMAGE": "input_image_tokens",
    "VIDEO": "input_video_tokens",
}
_MODALITIES: Final[dict[str, dict[Any, str]]] = {
    "prompt_tokens_details": _INPUT,
    "tool_use_prompt_tokens_details": _INPUT,
    "cache_tokens_details": {"AUDIO": "cached_audio_tokens"},
    "candidates_tokens_details": {
        modality: field.replace("input", "output") for modality, field in _INPUT.items()
    },
}

GEMINI: Final = Gemini()
