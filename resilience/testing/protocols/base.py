"""What a wire protocol must know."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from resilience.testing.answer import Answer
from resilience.testing.reply import Reply

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Fault:
    """An error in a provider's own terms."""

    status: int
    type: str
    code: str | None
    message: str
    retry_after: float | None


class Protocol(ABC):
    """Puts answers and errors in one provider's form. A stream is start, chunks, end."""

    runs_model: ClassVar[bool] = True
    stream_type: ClassVar[str] = "text/event-stream"
    request_id_header: ClassVar[str] = "x-request-id"
    error_types: ClassVar[Mapping[int, str]]
    """By status. 400 and 500 stand in for the statuses that are not listed."""
    finish_reasons: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def whole(self, answer: Answer) -> Json: ...

    @abstractmethod
    def error(self, fault: Fault) -> Json: ...

    def output_cap(self, body: Json) -> int | None:
        return None

    def billed_output(self, answer: Answer) -> int:
        return answer.usage.output_tokens

    def start(self, answer: Answer) -> bytes:
        return b""

    def chunks(self, answer: Answer) -> Iterator[bytes]:
        """One item for each piece of text and each tool call, with the events that frame it."""
        return iter(())

    def end(self, answer: Answer) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def error_event(self, fault: Fault) -> bytes:
        return sse(self.error(fault))

    def error_headers(self, fault: Fault) -> dict[str, str]:
        return {} if fault.retry_after is None else {"retry-after": f"{fault.retry_after:g}"}

    def finish_reason(self, answer: Answer) -> str:
        return self.finish_reasons.get(answer.finish_reason, answer.finish_reason)

    def fault(self, reply: Reply) -> Fault:
        status = reply.status if reply.status >= 300 else 503
        usual = self.error_types.get(status) or self.error_types[500 if status >= 500 else 400]
        message = reply.error_message or f"The fake provider was told to fail with {status}."
        return Fault(
            status, reply.error_type or usual, reply.error_code, message, reply.retry_after
        )


def encode(value: Any) -> bytes:
    return json.dumps(value).encode()


def sse(data: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + encode(data) + b"\n\n"
