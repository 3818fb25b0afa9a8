"""Everything that waits, in a blocking form and an asyncio form.

The rest of the package is coroutines that wait only through a port. With the blocking port they
never suspend, so `drive` runs them to the end on the caller's thread, inside a running loop too.
"""

import asyncio
import select
import socket
import ssl
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from inspect import isawaitable
from time import monotonic
from typing import Any, Final, TypeVar

from resilience.core.clock import Clock
from resilience.core.watch import Watch

T = TypeVar("T")

END: Final = object()
"""What `Port.next` gives when an iterator is used up."""

_READ_SIZE = 65536
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through the blocking port."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError(
        "A layer awaited something that needs an event loop during a synchronous call. "
        "Wait with `await call.sleep(seconds)`, which suits both kinds of call."
    )


class Port:
    """The blocking port."""

    is_async = False

    async def result(self, value: Any) -> Any:
        """The outcome of calling something that may be a coroutine function."""
        return await value if isawaitable(value) else value

    async def watched(self, watch: Watch, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call out to a provider, within the watch's time."""
        return watch.over(function, argument)

    def next(self, iterator: Any) -> Any:
        return next(iterator, END)

    async def sleep(self, clock: Clock, seconds: float) -> None:
        clock.sleep(seconds)

    async def wait(self, future: "Future[None]", seconds: float) -> None:
        """Wait until another thread or task completes the future, or the time is up."""
        wait([future], seconds)

    async def offload(self, function: Callable[[], T]) -> T:
        """Run something slow without holding up an event loop."""
        return function()

    async def send(self, sock: socket.socket, data: bytes, timeout: float) -> None:
        if sock.gettimeout() != timeout:
            sock.settimeout(timeout)
        sock.sendall(data)

    async def receive(self, sock: socket.socket, timeout: float) -> bytes:
        if sock.gettimeout() != timeout:
            sock.settimeout(timeout)
        return sock.recv(_READ_SIZE)


class AsyncioPort(Port):
    """The asyncio port."""

    is_async = True

    def watched(self, watch: Watch, function: Callable[[Any], Any], argument: Any) -> Any:
        return watch.over_awaited(function, argument)

    def next(self, iterator: Any) -> Any:
        return anext(iterator, END)

    async def sleep(self, clock: Clock, seconds: float) -> None:
        await clock.asleep(seconds)

    async def wait(self, future: "Future[None]", seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def send(self, sock: socket.socket, data: bytes, timeout: float) -> None:
        if sock.gettimeout() != 0:
            sock.setblocking(False)
        while True:
            try:
                data = data[sock.send(data) :]
                if not data:
                    return
            except _WOULD_BLOCK:
                await self._ready(sock, timeout, writing=True)

    async def receive(self, sock: socket.socket, timeout: float) -> bytes:
        deadline = monotonic() + timeout
        while True:
            await self._ready(sock, timeout, writing=False)
            try:
                return sock.recv(_READ_SIZE)
            except _WOULD_BLOCK:  # Only a part of a TLS record has come.
                timeout = deadline - monotonic()
                if timeout <= 0:
                    raise TimeoutError("timed out") from None

    async def _ready(self, sock: socket.socket, timeout: float, *, writing: bool) -> None:
        loop, descriptor = asyncio.get_running_loop(), sock.fileno()
        ready: asyncio.Future[bool] = loop.create_future()
        try:
            (loop.add_writer if writing else loop.add_reader)(descriptor, _resolve, ready, True)
        except NotImplementedError:  # Windows' default loop cannot watch a socket.
            reads, writes = ([], [sock]) if writing else ([sock], [])
            in_time = any(
                await asyncio.to_thread(lambda: select.select(reads, writes, [], timeout))
            )
        else:
            timer = loop.call_later(timeout, _resolve, ready, False)
            try:
                in_time = await ready
            finally:
                timer.cancel()
                (loop.remove_writer if writing else loop.remove_reader)(descriptor)
        if not in_time:
            raise TimeoutError("timed out")


def _resolve(future: "asyncio.Future[bool]", value: bool) -> None:
    if not future.done():
        future.set_result(value)


BLOCKING: Final = Port()
ASYNCIO: Final = AsyncioPort()
