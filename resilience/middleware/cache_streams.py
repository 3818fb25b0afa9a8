"""Copies a stream as its caller reads it, and plays a copy back."""

import json
from collections import deque
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any

from resilience.core.call import Call
from resilience.core.port import END
from resilience.core.stream import Stream

OnEnd = Callable[[list[Any]], Awaitable[None]]


class Replay(Stream):
    """A stream that is over before it starts, with all its chunks ready."""

    def __init__(self, call: Call, chunks: list[Any]) -> None:
        self.record, self._port, self._ready = call.record, call.port, deque(chunks)


class _Copier(Stream):
    """The stream inside settles the attempt, also when this one is dropped."""

    def __init__(self, call: Call, inner: Stream, room: int, on_end: OnEnd) -> None:
        self.record, self._port = call.record, call.port
        self._call, self._inner, self._room, self._on_end = call, inner, room, on_end
        self._copies: list[Any] | None = []

    async def pull(self, step: Callable[[Any], Any] | None = None) -> Any:
        copies, self._copies = self._copies, None  # An error leaves no copy.
        chunk = await self._inner.pull(step)
        if copies is None or self._room < 0:
            return chunk
        if chunk is END:
            await self._on_end(copies)
            return END
        try:
            # At once, since an SDK's helpers build their final message inside the chunks.
            dumped = self._call.route.dump_chunk(self._call, chunk)
            self._room -= len(json.dumps(dumped, separators=(",", ":")))
        except Exception:
            return chunk
        if dumped is not None:
            copies.append(dumped)
            self._copies = copies
        return chunk

    async def aclose(self) -> None:
        self._room = -1
        await self._inner.aclose()


def copying(call: Call, room: int, on_end: OnEnd) -> Call:
    """The call, changed so that `on_end` gets its chunks if it is read to its end and fits."""
    present, route = call.route.present, copy(call.route)
    route.present = lambda inner, reply, stream: present(  # type: ignore[method-assign, assignment]
        inner, reply, stream if inner.target else _Copier(call, stream, room, on_end)
    )
    return call.replace(route=route)
