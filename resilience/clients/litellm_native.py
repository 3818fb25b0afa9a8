"""litellm's functions that speak Anthropic's or Google's own API, and stream its raw bytes."""

import json
from contextlib import suppress
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Final

from resilience.clients.adapter import ClientCall
from resilience.clients.formats.anthropic_messages import Messages, MessagesReader
from resilience.clients.formats.gemini import Gemini, GeminiReader
from resilience.clients.litellm_route import LitellmRoute
from resilience.core.format import METADATA, Request, StreamReader
from resilience.core.route import Source
from resilience.core.stream import Stream


class _FromBytes(StreamReader):
    """Reads server-sent events, which may be split anywhere."""

    _unfinished = b""

    def feed(self, chunk: Any) -> int:
        if not isinstance(chunk, bytes):
            return super().feed(chunk)
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        kind = METADATA
        for line in lines:
            if line.startswith(b"data:"):
                with suppress(ValueError):
                    kind |= super().feed(json.loads(line[5:]))
        return kind


class _MessagesReader(_FromBytes, MessagesReader):
    pass


class _GeminiReader(_FromBytes, GeminiReader):
    pass


class _Messages(Messages):
    name = "litellm-messages"

    def reader(self, request: Request) -> StreamReader:
        return _MessagesReader()


class _Gemini(Gemini):
    name = "litellm-gemini"

    def reader(self, request: Request) -> StreamReader:
        return _GeminiReader()


RAW_MESSAGES: Final = _Messages()
RAW_GEMINI: Final = _Gemini()


class NativeRoute(LitellmRoute):
    def source(self, call: ClientCall, reply: Any) -> Source | None:  # type: ignore[override]
        # A blocking call may be given an async stream, which we can only charge an estimate.
        readable = hasattr(reply, "__anext__" if call.port.is_async else "__next__")
        return super().source(call, reply) if readable else None

    def present(self, call: ClientCall, reply: Any, stream: Stream) -> Any:  # type: ignore[override]
        if isinstance(reply, GeneratorType | AsyncGeneratorType):  # These have no subclasses.
            return stream
        return super().present(call, reply, stream)
