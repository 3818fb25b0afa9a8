"""Google's generateContent API: google-genai's arguments and objects, or the REST JSON."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from resilience.clients.formats.finish import finish_reason
from resilience.clients.formats.gemini_usage import either, gemini_usage
from resilience.clients.formats.sizing import Size, output_size
from resilience.clients.formats.values import (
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


class Gemini(Format):
    name = "gemini"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        size.content(request.get("contents"))
        # The SDK has one config. REST keeps the generation's options apart from the others.
        options = fields(request.get("config")) or request
        config = fields(either(request, "generation_config")) or options
        if system := either(options, "system_instruction"):
            size.content(system)
        if tools := options.get("tools"):
            size.tools(tools)
        if schema := either(config, "response_schema") or either(config, "response_json_schema"):
            size.schema(schema)
        if tier := either(options, "service_tier"):
            size.service_tier(tier)
        if modalities := either(config, "response_modalities"):
            size.output_modalities(modalities)
        elif "-image" in model:
            size.most.output_image_tokens = 1
        if either(options, "cached_content"):
            size.open_ended = True
        cap = limit(either(config, "max_output_tokens"))
        return size.demand(cap, limit(either(config, "candidate_count")))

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
        if reader.usage and reader.output_bytes and not reader.usage.output_tokens:
            reader.usage = None
        return reader

    def reader(self, request: Request) -> StreamReader:
        return GeminiReader()


class GeminiReader(StreamReader):
    """A reply and a stream's chunk have one shape."""

    _counts: Any = None
    _counted_bytes = 0
    _searches = 0

    def feed(self, chunk: Any) -> int:
        body = fields(chunk)
        if self.model is None:
            self.model = text(either(body, "model_version"))
            self.request_id = text(either(body, "response_id"))
        kind = METADATA
        for each in items(body.get("candidates")):
            candidate = fields(each)
            for piece in items(fields(candidate.get("content")).get("parts")):
                kind |= self._feed_part(fields(piece))
            if grounding := either(candidate, "grounding_metadata"):
                self._note_searches(items(either(fields(grounding), "web_search_queries")))
            if reason := candidate.get("finish_reason") or candidate.get("finishReason"):
                self._finish(finish_reason(reason) or "other")
        if kind == METADATA:
            if either(fields(either(body, "prompt_feedback")), "block_reason"):
                self._finish("content_filter")
            if error := body.get("error"):
                self.error = error_object(error)
        self._note_usage(body.get("usage_metadata") or body.get("usageMetadata"))
        return kind

    def _feed_part(self, piece: Fields) -> int:
        if (said := piece.get("text")) and type(said) is str:
            self.output_bytes += len(said) if said.isascii() else utf8_size(said)
            return CONTENT
        if call := fields(either(piece, "function_call")):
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
            if type(used) is not dict:
                self._counts = used
            elif type(self._counts) is not dict:
                self._counts = dict(used)
            else:
                for name, value in used.items():
                    if value:
                        self._counts[name] = value
            self._counted_bytes = self.output_bytes
        if self._counts is not None and (self.ended or self.usage is None):
            usage = gemini_usage(self._counts)
            self.usage = usage or self.usage
            if usage and self.ended:
                usage.web_searches = self._searches
                counts_all = self._counted_bytes == self.output_bytes
                self.usage_is_final = counts_all and bool(
                    usage.output_tokens or not self.output_bytes
                )
            else:
                self.usage_is_final = False


GEMINI: Final = Gemini()
