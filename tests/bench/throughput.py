"""Calls per second in one process, and whether limits hold at that rate."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from resilience import RefusedError
from tests.bench import workload
from tests.bench.hand_built import OverLimitError
from tests.bench.lineup import BARE, HAND_BUILT, OURS, lineup, without
from tests.bench.report import Goals, Table
from tests.bench.settings import Limits
from tests.bench.timing import Pace, complete, finish
from tests.servers import RedisServer

TASKS, THREADS = 200, 16
PACE = Pace(turns=3, seconds=0.5)
RPM, CALLS_OFFERED = 300, 1000


def run(quick):
    pace, goals = PACE.shortened(quick), Goals()
    with RedisServer() as server:
        tasks, threads = (_rates(server.url, is_async, pace) for is_async in (True, False))
        limited = passed(server.url, Limits(rpm=RPM, fallbacks=()), CALLS_OFFERED)
    table = Table(
        "Decorated calls in one process",
        (
            "Contender",
            f"Per second, {TASKS} tasks",
            f"Per second, {THREADS} threads",
            f"Passed, of {CALLS_OFFERED:,} under rpm={RPM}",
        ),
    )
    for name in tasks:
        table.add(name, f"{tasks[name]:,.0f}", f"{threads[name]:,.0f}", limited[name])
    ratio = tasks[OURS] / tasks[HAND_BUILT]
    goals.check(f"{TASKS} tasks, times hand-built", "≥ 5", f"{ratio:.1f}", ratio >= 5)
    goals.check("Calls passed under the limit", RPM, limited[OURS], limited[OURS] == RPM)
    yield table
    yield goals


def _yielding():
    """Gives way once, as any real request does, so that all tasks are in flight together."""
    reply = workload.completion()

    async def ask(model, messages, max_tokens):
        await asyncio.sleep(0)
        return reply

    return ask


def _rates(url, is_async, pace):
    calls, seconds = Counter(), Counter()
    function = _yielding() if is_async else workload.instant(False)
    with lineup(url, is_async, function=function) as contenders:
        for turn in range(pace.turns + 1):
            for name, each in without(contenders, BARE).items():
                start = time.perf_counter()
                count = (in_tasks if is_async else _in_threads)(each, start + pace.seconds)
                complete(finish(each))
                if turn:  # The first opens the connections.
                    calls[name] += count
                    seconds[name] += time.perf_counter() - start
    return {name: calls[name] / seconds[name] for name in calls}


def in_tasks(contender, end, tasks=TASKS):
    async def work():
        count = 0
        while time.perf_counter() < end:
            await contender.call()
            count += 1
        return count

    return complete(_total(work, tasks))


async def _total(work, tasks):
    return sum(await asyncio.gather(*(work() for _ in range(tasks))))


def _in_threads(contender, end):
    def work(_):
        count = 0
        while time.perf_counter() < end:
            contender.call()
            count += 1
        return count

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS)))


def passed(url, limits, offered, tasks=TASKS):
    """How many of the calls each contender lets through."""

    def offer(contender):
        async def work():
            count = 0
            for _ in range(offered // tasks):
                with suppress(RefusedError, OverLimitError):
                    await contender.call()
                    count += 1
            return count

        return complete(_total(work, tasks))

    with lineup(url, True, function=_yielding(), limits=limits) as contenders:
        return {name: offer(each) for name, each in without(contenders, BARE).items()}
