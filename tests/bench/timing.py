"""Times contenders in turns, so that a slow spell of the machine falls on them all."""

import asyncio
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from resilience.core.port import drive


class Contender(NamedTuple):
    call: Callable
    finish: Callable | None = None
    """Completes its background work. None if it does all its work on the caller's thread."""


class Pace(NamedTuple):
    turns: int
    seconds: float
    """The length of one contender's turn."""
    gap: float = 0.0

    def shortened(self, quick):
        return Pace(min(self.turns, 2), self.seconds / 4, self.gap) if quick else self


# A turn outlasts the history's interval, so that its writes fall among the calls that are timed.
BACK_TO_BACK = Pace(turns=4, seconds=0.6)
SPACED = Pace(turns=6, seconds=0.8, gap=0.015)


@dataclass
class Samples:
    times: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0
    store_seconds: float = 0.0

    def figures(self):
        count = len(self.times)
        p99 = sorted(self.times)[int(count * 0.99)]
        median = statistics.median(self.times)
        return Figures(median, p99, self.cpu_seconds / count, self.store_seconds / count)


class Figures(NamedTuple):
    """Seconds per call."""

    median: float
    p99: float
    cpu: float
    store_cpu: float

    def over(self, baseline):
        return Figures(*(mine - base for mine, base in zip(self, baseline, strict=True)))


@cache
def _loop(pid):
    return asyncio.new_event_loop()


def complete(coroutine, is_async=True):
    """Async contenders share their process's event loop. Sync ones run with none."""
    return _loop(os.getpid()).run_until_complete(coroutine) if is_async else drive(coroutine)


def call_once(contender, is_async):
    return complete(_call(contender, is_async), is_async)


async def _call(contender, is_async):
    return await contender.call() if is_async else contender.call()


async def finish(contender):
    if contender.finish and asyncio.iscoroutine(waiting := contender.finish()):
        await waiting


def warm_up(contender, is_async):
    """A first call connects and loads scripts, and its background work imports SQLAlchemy."""
    call_once(contender, is_async)
    complete(finish(contender), is_async)


def redis_cpu(client):
    used = client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def race(contenders, is_async, pace, store_cpu=lambda: 0.0):
    """Each contender's `Figures`, by name."""
    samples = {name: Samples() for name in contenders}
    practice = Pace(1, min(pace.seconds, 0.05))
    for contender in contenders.values():
        warm_up(contender, is_async)
        complete(_turn(contender, is_async, practice, Samples(), store_cpu), is_async)
    order = list(contenders)
    for _ in range(pace.turns):
        for name in order:
            complete(_turn(contenders[name], is_async, pace, samples[name], store_cpu), is_async)
        order.append(order.pop(0))
    return {name: each.figures() for name, each in samples.items()}


async def _turn(contender, is_async, pace, samples, store_cpu):
    # One with no background work must not be charged for the idle threads of the others.
    cpu = time.process_time if contender.finish else time.thread_time
    call, now, times = contender.call, time.perf_counter, samples.times
    store_before, cpu_before = store_cpu(), cpu()
    end = now() + pace.seconds
    while (start := now()) < end:
        await call() if is_async else call()
        times.append(now() - start)
        if pace.gap:
            await asyncio.sleep(pace.gap) if is_async else time.sleep(pace.gap)
    await finish(contender)
    samples.cpu_seconds += cpu() - cpu_before
    samples.store_seconds += store_cpu() - store_before
