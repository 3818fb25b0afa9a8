"""Round trips to Redis, and what they cost when it is not on the same host."""

import statistics
import time

from tests.bench import litellm_router, workload
from tests.bench.lineup import BARE, EMBEDDED, HAND_BUILT, OURS, ROUTER, added, lineup, without
from tests.bench.network import provider_process, proxy
from tests.bench.report import Goals, Table, micros, mode
from tests.bench.timing import BACK_TO_BACK, call_once, complete, finish, race
from tests.servers import RedisServer

LONG_DELAY = 0.04
"""So long that a call's time, divided by it, is the number of round trips waited for."""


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
            with lineup(far.url, is_async, function=workload.instant(is_async)) as contenders:
                for name, each in without(contenders, BARE, EMBEDDED).items():
                    waited, made = observe(each, is_async, far, calls)
                    table.add(f"{name}, {mode(is_async)}", waited, made)
                    if name == OURS:
                        figure = f"Round trips waited for, {mode(is_async)}"
                        goals.check(figure, 1, waited, waited == 1)
        with provider_process() as provider, litellm_router.router(far.url, provider) as router:
            rival = litellm_router.contender(lambda: router.acompletion(**workload.request()))
            table.add(f"{ROUTER}, async", *observe(rival, True, far, calls))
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
    # The first calls also connect and load scripts.
    return int(statistics.median(waits[2:])), statistics.median_low(counts[2:])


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
