"""Every provider's reasons for stopping, in our five words."""

from typing import Any, Final

from resilience.core.format import FinishReason

_SPELLINGS: Final[dict[FinishReason, tuple[str, ...]]] = {
    "stop": ("stop", "eos", "end_turn", "stop_sequence", "STOP"),
    "length": (
        *("length", "model_length", "max_tokens", "max_output_tokens"),
        *("model_context_window_exceeded", "MAX_TOKENS"),
    ),
    "tool_calls": ("tool_calls", "function_call", "tool_use"),
    "content_filter": (
        *("content_filter", "refusal", "content_filtered", "guardrail_intervened"),
        *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
        *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
    ),
}
_REASONS: Final = {name: reason for reason, names in _SPELLINGS.items() for name in names}


def finish_reason(given: Any) -> FinishReason | None:
    return _REASONS.get(given, "other") if given and isinstance(given, str) else None
