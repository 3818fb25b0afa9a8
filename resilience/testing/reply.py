"""One step of the fake provider's script."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_ENDINGS = ("stall_after", "cut_after", "end_after", "error_after")
_AMOUNTS = (
    *_ENDINGS,
    *("chunks", "delay", "chunk_delay", "keep_alive", "input_tokens", "output_tokens"),
    *("cached_tokens", "cache_write_tokens", "reasoning_tokens"),
)


@dataclass(frozen=True)
class ToolCall:
    """A tool that the model asks the caller to run."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """How to answer one request, in whichever protocol it arrives."""

    text: str | None = None
    """Left out: a greeting of five words, or `chunks` words, or nothing beside tool calls."""
    chunks: int | None = None
    """How many pieces the text is streamed in. Left out: one for each word."""
    tool_calls: Sequence[ToolCall] = ()
    """Each is one more chunk, after the text."""
    finish_reason: str | None = None
    """`stop`, `length`, `content_filter` or `tool_calls` are translated; others go as they are."""
    model: str | None = None
    """The model that the reply names. Left out: the one requested."""

    input_tokens: int = 10
    """Cache reads and writes included."""
    output_tokens: int | None = None
    """Reasoning included. Left out: one for each chunk, plus `reasoning_tokens`."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usage: bool | Mapping[str, Any] | None = True
    """A mapping is sent as the usage object itself. `False` or `None` sends no usage."""

    status: int = 200
    error_type: str | None = None
    """Left out, as for the next two: what the provider sends with `status`."""
    error_code: str | None = None
    error_message: str | None = None
    retry_after: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    body: bytes | str | Mapping[str, Any] | Sequence[Any] | None = None
    """Sent in place of a made-up body: bytes and text as they are, anything else as JSON."""
    content_type: str = "application/json"

    delay: float = 0
    """Seconds before the first byte."""
    chunk_delay: float = 0
    """Seconds between chunks."""
    wait_for: threading.Event | None = None
    """Send nothing until this is set."""
    hang: bool = False
    """Never answer."""
    reset: bool = False
    """Reset the connection in place of an answer."""

    stall_after: int | None = None
    """Fall silent after this many chunks. At 0, here and below, only the start event is sent."""
    keep_alive: float | None = None
    """While stalled, send a keep-alive this often, in seconds."""
    cut_after: int | None = None
    """Drop the connection after this many chunks."""
    end_after: int | None = None
    """End the HTTP response properly after this many chunks, without the closing events."""
    error_after: int | None = None
    """Answer 200, then send an error event after this many chunks. `status` picks its kind."""

    def __post_init__(self) -> None:
        for name in _AMOUNTS:
            if not (getattr(self, name) or 0) >= 0:
                raise ValueError(f"Reply: {name} must be 0 or more, not {getattr(self, name)!r}.")
        endings = [name for name in _ENDINGS if getattr(self, name) is not None]
        if len(endings) > 1:
            raise ValueError(f"Reply: a response ends only one way. Drop {' or '.join(endings)}.")
        if self.keep_alive is not None and self.stall_after is None:
            raise ValueError("Reply: keep_alive applies to a stall. Add stall_after=0.")
        if self.cached_tokens + self.cache_write_tokens > self.input_tokens:
            raise ValueError("Reply: input_tokens includes the cached tokens, so raise it.")

    @property
    def breaks_after(self) -> int | None:
        """The number of chunks after which the response goes wrong, if it does."""
        counts = (self.stall_after, self.cut_after, self.end_after, self.error_after)
        return next((count for count in counts if count is not None), None)
