"""The SDKs' ways to hand over a stream: as it is, in a helper, or in a raw response."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import wrapt

from resilience.clients.streams import lookalike
from resilience.core.stream import Stream


def is_raw(reply: object) -> bool:
    """Whether this came from `with_raw_response` or `with_streaming_response`."""
    return "http_response" in getattr(reply, "__dict__", ())


def sdk_stream(reply: Any) -> Any:
    return reply._parse() if is_raw(reply) else reply


def presented(reply: Any, stream: Stream, is_async: bool) -> Any:
    """The reply, changed so that every way to read or close it leads to our stream."""
    theirs = sdk_stream(reply)
    view = lookalike(theirs, stream, is_async)
    view.response = _StreamedResponse(theirs.response, stream)
    if not is_raw(reply):
        return view
    raw = object.__new__(type(reply))
    raw.__dict__.update(
        vars(reply),
        http_response=view.response,
        _parsed_by_type={reply._cast_to: view},
        record=stream.record,
    )
    return raw


class _StreamedResponse(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The HTTP response of a stream. Its body is our stream's events, encoded again."""

    def __init__(self, response: Any, stream: Stream) -> None:
        super().__init__(response)
        self._self_stream = stream

    def close(self) -> None:
        self._self_stream.close()

    async def aclose(self) -> None:
        await self._self_stream.aclose()

    def iter_bytes(self, chunk_size: int | None = None) -> Iterator[bytes]:
        chunk = None
        for chunk in self._self_stream:
            yield from _pieces(_event(chunk), chunk_size)
        yield from _pieces(_ending(chunk), chunk_size)

    async def aiter_bytes(self, chunk_size: int | None = None) -> AsyncIterator[bytes]:
        chunk = None
        async for chunk in self._self_stream:
            for piece in _pieces(_event(chunk), chunk_size):
                yield piece
        for piece in _pieces(_ending(chunk), chunk_size):
            yield piece

    iter_raw, aiter_raw = iter_bytes, aiter_bytes

    def __getattr__(self, name: str) -> Any:
        # The library's own readers all come down to the two above.
        if name.removeprefix("a") in ("iter_text", "iter_lines", "read"):
            return getattr(self.__class__, name).__get__(self)
        return getattr(self.__wrapped__, name)


def _event(chunk: Any) -> bytes:
    data = chunk if isinstance(chunk, dict) else chunk.to_dict(mode="json", warnings=False)
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


def _ending(last_chunk: Any) -> bytes:
    return b"data: [DONE]\n\n" if hasattr(last_chunk, "choices") else b""


def _pieces(data: bytes, size: int | None) -> Iterator[bytes]:
    step = size or len(data) or 1
    return (data[start : start + step] for start in range(0, len(data), step))
