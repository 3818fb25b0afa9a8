"""A streamed reply that settles its attempt exactly once, however it ends.

It is an object rather than an async generator, because a running event loop adopts any async
generator, one that is driven synchronously too, and may end it early with no error.
"""

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from math import inf
from typing import Any, Protocol, Self

from resilience.core.call import Call
from resilience.core.errors import DeadlineExceededError
from resilience.core.format import CONTENT, HIDDEN, StreamReader
from resilience.core.port import END, drive
from resilience.core.process import Worker, renew_after_fork
from resilience.core.records import CallRecord
from resilience.core.route import Source
from resilience.core.watch import Watch

log = logging.getLogger("resilience")

MAX_BUFFERED = 1000
"""A stream that has sent this much metadata is handed to the caller, content or not."""

_open_streams: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()
_closing: set["asyncio.Task[None]"] = set()


class StreamAttempt(Protocol):
    """The attempt that a stream belongs to."""

    call: Call
    watch: Watch
    timing: Any

    def watched(self, watch: Watch, function: Callable[[Any], Any], argument: Any) -> Any: ...
    def first_content(self) -> None: ...
    def end_stream(
        self, reader: StreamReader, chunks: int, error: BaseException | None, closed: bool
    ) -> BaseException | None: ...
    def defer(self, job: Callable[[], None]) -> None: ...
    async def settle_now(self) -> None: ...


class Stream:
    """Iterate it as the call was made: with `for` after a sync call, `async for` after an async."""

    _over = True
    _all_content = False
    _late: BaseException | None = None
    """Why it was ended while no one was reading it."""

    def __init__(self, attempt: StreamAttempt, source: Source, reader: StreamReader) -> None:
        self.record: CallRecord = attempt.call.record
        self._attempt = attempt
        self._watch, self._time_next_wait = attempt.watch, attempt.timing.next_wait
        self._port = attempt.call.port
        self._loop = asyncio.get_running_loop() if self._port.is_async else None
        self._iterator, self._close_source = source
        self._reader = reader
        self._ready: deque[Any] = deque()
        self._chunks = 0
        self._silent_for = 0.0
        self._over = False
        _open_streams[id(self)] = self
        if attempt.call.deadline != inf:
            _sweeper.ensure_running()

    async def open(self) -> None:
        """Read up to the first content, so that a failure before it can be retried."""
        while not self._chunks and len(self._ready) < MAX_BUFFERED:
            chunk = await self._read(self._port.next, opening=True)
            if chunk is END:
                return
            self._ready.append(chunk)
        self._attempt.first_content()

    async def pull(self, step: Callable[[Any], Any] | None = None) -> Any:
        """The next chunk, or END. `step` takes it from the source, in place of `next`."""
        if self._ready:
            return self._ready.popleft()
        if self._late is not None:
            late, self._late = self._late, None
            raise late
        return END if self._over else await self._read(step or self._port.next, opening=False)

    async def _read(self, step: Callable[[Any], Any], opening: bool) -> Any:
        attempt = self._attempt
        while True:
            try:
                began = 0.0 if opening else self._time_next_wait(self._silent_for)
                chunk = await attempt.watched(self._watch, step, self._iterator)
            except BaseException as error:
                return await self._end(error, closed=False)
            if chunk is END or self._over:
                return await self._end(None, closed=False)
            shown = self._take(chunk, began)
            if opening and self._reader.error is not None:
                return await self._end(None, closed=False)
            if shown:
                return chunk

    def _take(self, chunk: Any, began: float) -> bool:
        """Note a chunk, for which the wait began then. False if only we asked for it."""
        kind = self._reader.feed(chunk)
        if self.record.content is not None:
            self.record.content.feed(chunk, self._all_content)
        if kind == CONTENT or self._all_content:
            self._chunks += 1
            self._silent_for = 0.0
            return True
        if began:
            self._silent_for += self._attempt.call.clock.monotonic() - began
        return kind != HIDDEN

    async def _end(self, error: BaseException | None, closed: bool) -> Any:
        if not self._over:
            self._over = True
            # The settlement is queued before anything is awaited, so no cancellation can lose it.
            error = self._attempt.end_stream(self._reader, self._chunks, error, closed)
            await _close(self._attempt, self._close_source)
            if error is None or isinstance(error, Exception):
                await self._attempt.settle_now()
        if error is not None:
            try:
                raise error
            finally:
                del error
        return END

    async def aclose(self) -> None:
        self._ready.clear()
        await self._end(None, closed=True)

    def close(self) -> Any:
        """End the stream early. After an async call, await the result."""
        return self.aclose() if self._port.is_async else drive(self.aclose())

    def abandon(self, error: Exception | None = None) -> None:
        """End the stream without waiting or locking, as the garbage collector requires."""
        if self._over:
            return
        self._over = True
        attempt, close_source, loop = self._attempt, self._close_source, self._loop
        self._late = attempt.end_stream(self._reader, self._chunks, error, True)

        def close() -> None:
            if loop is None:
                drive(_close(attempt, close_source))
            elif not loop.is_closed():
                loop.call_soon_threadsafe(lambda: _start(_close(attempt, close_source)))

        attempt.defer(close)

    __del__ = abandon

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # This is `pull` without its coroutines, which would cost more than all the rest of a chunk.
        while not (self._over or self._ready):
            try:
                began = self._time_next_wait(self._silent_for)
                chunk = self._watch.over(next, self._iterator)
            except BaseException as error:
                drive(self._end(None if type(error) is StopIteration else error, closed=False))
            else:
                if not self._over and self._take(chunk, began):
                    return chunk
        chunk = drive(self.pull())
        if chunk is END:
            raise StopIteration
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        # As in `__next__`, going through `pull` would cost about as much as the rest of a chunk.
        while not (self._over or self._ready):
            try:
                began = self._time_next_wait(self._silent_for)
                chunk = await self._watch.over_awaited(anext, self._iterator)
            except BaseException as error:
                await self._end(None if type(error) is StopAsyncIteration else error, closed=False)
            else:
                if not self._over and self._take(chunk, began):
                    return chunk
        chunk = await self.pull()
        if chunk is END:
            raise StopAsyncIteration
        return chunk

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _streams() -> list[Stream]:
    """A snapshot, which other threads may outdate but cannot break."""
    return [stream for ref in _open_streams.valuerefs() if (stream := ref()) is not None]


def stop_sweeping() -> None:
    """End the sweeper's thread now, if no stream needs it."""
    if all(stream._over for stream in _streams()):
        _sweeper.stop()


def abandon_open_streams() -> None:
    for stream in _streams():
        stream.abandon()


class _Sweeper:
    """Ends streams that are kept unread past their deadline, so that they let go of their hold."""

    def __init__(self) -> None:
        self._worker = Worker("streams", self._sweep)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._running = False
        for stream in _streams():
            stream._over = True  # It is the parent process's to settle.

    def ensure_running(self) -> None:
        if not self._running:
            self._running = True
            self._worker.wake()

    def stop(self) -> None:
        self._worker.stop(timeout=1)
        self._running = False

    def _sweep(self) -> float | None:
        self._running = False
        for stream in _streams():
            call = stream._attempt.call
            if stream._over or call.deadline == inf or call.route.user_code:
                continue
            if call.clock.monotonic() > call.deadline + 1 and not stream._attempt.watch.waiting:
                stream.abandon(DeadlineExceededError("the call's time was up"))
            else:
                self._running = True
        return 1.0 if self._running else None


_sweeper = _Sweeper()


async def _close(attempt: StreamAttempt, close_source: Callable[[], Any]) -> None:
    attempt.watch.stop()
    try:
        await attempt.call.port.result(close_source())
    except Exception as error:
        log.warning("Closing a stream raised %s.", type(error).__name__)


def _start(coroutine: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(coroutine)
    _closing.add(task)
    task.add_done_callback(_closing.discard)
