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
CALLS_ALLOWED, CALLS_OFFERED = 300, 1000
TIGHT = {
    "Requests a minute": Limits(rpm=CALLS_ALLOWED, fallbacks=()),
    "Tokens a minute": Limits(tpm=CALLS_ALLOWED * workload.CALL_TOKENS, fallbacks=()),
    "Daily budget": Limits(daily=round(CALLS_ALLOWED * workload.CALL_COST, 6), fallbacks=()),
}


def run(quick):
    pace, goals = PACE.shortened(quick), Goals()
    with RedisServer() as server:
        tasks, threads = (_rates(server.url, is_async, pace) for is_async in (True, False))
        limited = {kind: passed(server.url, each, CALLS_OFFERED) for kind, each in TIGHT.items()}
    rates = Table(
        "Decorated calls per second in one process",
        ("Contender", f"{TASKS} tasks", f"{THREADS} threads"),
    )
    counts = Table(
        f"Calls passed, of {CALLS_OFFERED:,} from {TASKS} tasks, "
        f"under a limit with room for {CALLS_ALLOWED}",
        ("Contender", *TIGHT),
    )
    for name in tasks:
        rates.add(name, f"{tasks[name]:,.0f}", f"{threads[name]:,.0f}")
        counts.add(name, *(each[name] for each in limited.values()))
    ratio = tasks[OURS] / tasks[HAND_BUILT]
    goals.check(f"{TASKS} tasks, times hand-built", "≥ 5", f"{ratio:.2f}", ratio >= 5)
    for kind, each in limited.items():
        # A call must fit with its whole output cap, so only a limit on requests is used to its end.
        exact = TIGHT[kind].rpm == CALLS_ALLOWED
        goal = CALLS_ALLOWED if exact else f"≤ {CALLS_ALLOWED}"
        met = each[OURS] == CALLS_ALLOWED if exact else 0 < each[OURS] <= CALLS_ALLOWED
        goals.check(f"Calls passed: {kind.lower()}", goal, each[OURS], met)
    yield from (rates, counts, goals)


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
