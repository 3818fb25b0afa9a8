"""What the stack needs to read from a provider's requests, replies and streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

from budgets.usage import Usage

Request = Mapping[str, Any]
FinishReason = Literal["stop", "length", "content_filter", "tool_calls", "other"]

# What a stream's chunk is. Metadata is held back until the first content; hidden chunks are those
# that only we asked for.
METADATA: Final = 0
CONTENT: Final = 1
HIDDEN: Final = 2


@dataclass(slots=True)
class Demand:
    """The most that a request can use, and what it probably will."""

    most: Usage
    """Bounds one request. `output_tokens` is left at 0: `cap` and `choices` bound the output."""
    likely_input: int
    cap: int | None
    """The request's own limit on output tokens for each choice; 0 if it has no output."""
    choices: int = 1
    open_ended: bool = False
    """The request does not determine its cost (provider-side tools, remote files, stored
    conversations), so the stack adds its allowance to `most`."""


@dataclass(slots=True)
class Reading:
    """What a reply says of itself."""

    usage: Usage | None = None
    """None when it is missing or absurd: the stack then charges a marked estimate."""
    model: str | None = None
    finish_reason: FinishReason | None = None
    tool_calls: tuple[str, ...] = ()
    """The names of the tools that the model called."""
    request_id: str | None = None
    error: Mapping[str, Any] | None = None
    """The provider's error object, when a reply with status 200 reports a failure."""
    output_bytes: int = 0
    """The size of the output seen, for estimates. Needed only while `usage` is not final."""


class StreamReader(Reading):
    """A reading that grows as a stream's chunks are fed to it, in constant memory."""

    ended = False
    """The provider's end marker was seen."""
    usage_is_final = False
    """False while `usage` is an early snapshot, such as the input count of a start event."""

    def feed(self, chunk: Any) -> int:
        """Take note of a chunk, and say whether it is METADATA, CONTENT or HIDDEN."""
        raise NotImplementedError


class Format:
    """Reads one wire API. Requests are never changed in place."""

    name = "unknown"
    embedding = False

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        raise NotImplementedError

    def with_cap(self, request: Request, cap: int, provider: str) -> Request | None:
        """The request with an output limit added, or None if it cannot take one."""
        return None

    def for_stream(self, request: Request, provider: str) -> Request:
        """The request as it must be sent for its stream to report usage."""
        return request

    def read(self, reply: Any) -> Reading:
        """Read an SDK's reply object or the same reply as decoded JSON."""
        raise NotImplementedError

    def reader(self, request: Request) -> StreamReader:
        """A reader for the stream of `request`, as the caller wrote it."""
        raise NotImplementedError
