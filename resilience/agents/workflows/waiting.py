"""Runs sync code from an async workflow, async code from a sync one, and either side by side."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextvars import copy_context
from functools import cache, partial
from inspect import isawaitable
from math import inf
from typing import Any

from resilience.core.errors import DeadlineExceededError
from resilience.core.port import Port, drive
from resilience.engine.parts import Part

GRACE = 0.02
"""Seconds past a deadline before a step is given up, so that its calls' own limits act first."""
WIND_UP = 0.25
"""Seconds for a call that is ending to note its cost, or for a last step that begins late."""


def out_of_time() -> DeadlineExceededError:
    return DeadlineExceededError("The step was still running when its time was up.")


def in_thread(function: Callable[[], Any]) -> "Future[Any]":
    """Not a pool's thread: a stalled step must hold up neither other work nor the exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except StopIteration:  # An asyncio future cannot carry it, and would never end.
            future.set_exception(RuntimeError("The step raised StopIteration."))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return future


async def off_the_loop(function: Callable[[Any], Any], argument: Any) -> Any:
    value = await asyncio.wrap_future(in_thread(partial(function, argument)))
    return await value if isawaitable(value) else value


async def outcome(port: Port, value: Any, seconds: float = inf) -> Any:
    """The value or, if it is awaitable, what it comes to within the time."""
    if not isawaitable(value):
        return value
    timed = _within(value, seconds)
    if port.is_async:
        return await timed
    loop = _shared_loop(os.getpid())
    if asyncio._get_running_loop() is loop:  # It cannot serve what it is blocked by.
        return in_thread(partial(asyncio.run, timed)).result()
    future = asyncio.run_coroutine_threadsafe(timed, loop)
    try:
        return future.result()
    finally:
        future.cancel()


async def _within(awaitable: Awaitable[Any], seconds: float) -> Any:
    try:
        async with asyncio.timeout(None if seconds == inf else seconds) as limit:
            return await awaitable
    except TimeoutError:
        if limit.expired():
            raise out_of_time() from None
        raise
    except asyncio.CancelledError as cancel:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("Something that the step awaited was cancelled.") from cancel


@cache
def _shared_loop(_process: int) -> asyncio.AbstractEventLoop:
    """One for all async steps of sync workflows, since an async client stays with its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="resilience-steps", daemon=True).start()
    return loop


def detached(work: Coroutine[Any, Any, Any], seconds: float, part: Part) -> Any:
    """Run blocking work on a thread, which is left behind if it outlasts its time."""
    future = in_thread(partial(drive, work))
    if not wait([future], seconds).done and any(each.status == "running" for each in part.calls):
        wait([future], WIND_UP)
    if not future.done():
        raise out_of_time()
    return future.result()


async def side_by_side(
    port: Port, work: Callable[[], Coroutine[Any, Any, None]], count: int, seconds: float
) -> None:
    """Run `count` workers. If one raises, tasks are cancelled and threads are left behind."""
    workers: list[Any]
    if port.is_async:
        workers = [asyncio.create_task(work()) for _ in range(count)]
        try:
            await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
    else:
        workers = [in_thread(lambda: drive(work())) for _ in range(count)]
        # Steps keep their own time, so this limit is for a hook that stalls.
        wait(workers, None if seconds == inf else seconds + 2 * WIND_UP, FIRST_EXCEPTION)
        wait(workers, WIND_UP)
    for worker in workers:
        if worker.done() and not worker.cancelled():
            worker.result()
