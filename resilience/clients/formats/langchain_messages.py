"""Reads a LangChain message, which has one shape for every provider."""

from typing import Any

from budgets.usage import Usage
from resilience.clients.formats.finish import finish_reason
from resilience.clients.formats.sizing import output_size
from resilience.clients.formats.values import (
    ODD,
    Fields,
    believable,
    count,
    fields,
    items,
    part,
    text,
    with_call,
)
from resilience.core.format import CONTENT, METADATA, StreamReader


class LangChainReader(StreamReader):
    """A message, or its chunks, whose counts add up. There is no end marker."""

    ended = True

    def feed(self, chunk: Any) -> int:
        message = fields(chunk)
        about = fields(message.get("response_metadata"))
        self.model = text(about.get("model_name") or about.get("model")) or self.model
        reason = finish_reason(about.get("finish_reason") or about.get("stop_reason"))
        self.finish_reason = reason or self.finish_reason
        if usage := langchain_usage(message.get("usage_metadata")):
            usage.service_tier = text(about.get("service_tier"))
            self.usage = self.usage + usage if self.usage else usage
            self.usage_is_final = self.usage.input_tokens > 0 and usage.output_tokens > 0
        elif message.get("content"):
            self.usage_is_final = False
        calls = items(message.get("tool_calls"))
        for call in calls:
            self.tool_calls = with_call(self.tool_calls, fields(call).get("name"))
        content = message.get("content")
        self.output_bytes += output_size(content or "")
        return CONTENT if content or calls else METADATA


def langchain_usage(reported: Any) -> Usage | None:
    try:
        used = fields(reported)
        given = fields(used.get("input_token_details"))
        made = fields(used.get("output_token_details"))
        long_writes = part(given.get("ephemeral_1h_input_tokens"))
        writes_by_ttl = long_writes + part(given.get("ephemeral_5m_input_tokens"))
        usage = Usage(
            count(used.get("input_tokens")),
            count(used.get("output_tokens")),
            _detail(given, "cache_read"),
            _detail(given, "cache_creation") or writes_by_ttl,
            _detail(made, "reasoning"),
            long_cache_write_tokens=long_writes,
            input_audio_tokens=part(given.get("audio")),
            output_audio_tokens=part(made.get("audio")),
        )
    except ODD:
        return None
    return believable(usage)


def _detail(details: Fields, name: str) -> int:
    """ChatOpenAI puts the service tier in front of a detail's name."""
    return sum(part(details.get(tier + name)) for tier in ("", "priority_", "flex_"))
