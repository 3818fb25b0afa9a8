"""Round trips to Redis, and what they cost when it is not on the same host."""

import asyncio
import statistics
import time
from functools import partial

from tests.bench import hand_built, litellm_router, ours, workload
from tests.bench.lineup import EMBEDDED, HAND_BUILT, OURS, ROUTER, added, lineup, without
from tests.bench.network import provider_process, proxy
from tests.bench.report import Goals, Table, micros, mode
from tests.bench.timing import BACK_TO_BACK, Contender, call_once, complete, finish, race
from tests.servers import RedisServer

LONG_DELAY = 0.08
"""So long that even the Router's time, divided by it, is the number of round trips waited for."""


def run(quick):
    goals = Goals()
    with RedisServer() as server:
        yield _counts(server, goals, calls=3 if quick else 5)
        yield _distant(server, goals, BACK_TO_BACK.shortened(quick))
    yield goals


def _counts(server, goals, calls):
    table = Table(
        "Round trips to Redis for one call, alone",
        ("Contender", "Waited for", "With those in the background"),
    )
    with proxy(server, LONG_DELAY) as far:
        for is_async in (False, True):
            function, request = workload.instant(is_async), workload.request()
            # Closed before the rivals' turns, or its idle scripts would count as theirs.
            with ours.full_stack(far.url) as stack:
                mine = ours.contender(stack, stack(function), is_async, request)
                waited, made = observe(mine, is_async, far, calls)
            table.add(f"{OURS}, {mode(is_async)}", waited, made)
            goals.check(f"Round trips waited for, {mode(is_async)}", 1, waited, waited == 1)
            rival = hand_built.contender(far.url, function, is_async, request)
            table.add(f"{HAND_BUILT}, {mode(is_async)}", *observe(rival, is_async, far, calls))
        with provider_process() as provider, litellm_router.router(far.url, provider) as router:
            for is_async, send in ((False, router.completion), (True, router.acompletion)):
                rival = Contender(partial(send, **workload.request()), partial(_until_quiet, far))
                table.add(f"{ROUTER}, {mode(is_async)}", *observe(rival, is_async, far, calls))
    return table


def observe(contender, is_async, far, calls):
    """The round trips that a call waits for, by its time, and all that the proxy sees."""
    waits, counts = [], []
    for _ in range(2 + calls):
        before, start = far.round_trips, time.perf_counter()
        call_once(contender, is_async)
        waits.append((time.perf_counter() - start) // LONG_DELAY)
        complete(finish(contender))
        counts.append(far.round_trips - before)
    # The first calls also connect and load scripts, and any may meet a script run on a timer.
    return int(statistics.median(waits[2:])), min(counts[2:])


async def _until_quiet(far):
    """The Router's accounting goes on in threads and tasks that nothing waits for."""
    seen = None
    while seen != (seen := far.round_trips):
        await asyncio.sleep(LONG_DELAY * 1.25)


def _distant(server, goals, pace):
    table = Table(
        "Added to a decorated call, Redis 1 ms away (µs)", ("Call", "Contender", "Median", "p99")
    )
    with proxy(server, 0.001) as far:
        for is_async in (False, True):
            with lineup(far.url, is_async, function=workload.instant(is_async)) as contenders:
                figures = added(race(without(contenders, EMBEDDED), is_async, pace))
            for name, each in figures.items():
                table.add(mode(is_async), name, micros(each.median), micros(each.p99))
            figure = f"Time: Redis 1 ms away, {mode(is_async)}, of hand-built"
            goals.share(figure, figures[OURS].median, figures[HAND_BUILT].median, 1 / 5)
    return table
