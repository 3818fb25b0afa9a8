"""Time and CPU added to a call, with Redis on loopback."""

from functools import partial

from tests.bench import workload
from tests.bench.lineup import HAND_BUILT, OURS, added, lineup
from tests.bench.report import Goals, Table, micros, mode
from tests.bench.timing import BACK_TO_BACK, SPACED, race, redis_cpu
from tests.servers import RedisServer

# The most that we may add, as a share of what the hand-built stack adds: time, then CPU.
PACES = {"back to back": (BACK_TO_BACK, 1 / 5, 1 / 3), "15 ms apart": (SPACED, 1 / 2, 1)}


def run(quick):
    goals = Goals()
    with RedisServer() as server, server.client() as redis:
        store_cpu = partial(redis_cpu, redis)
        for pacing, (pace, time_goal, cpu_goal) in PACES.items():
            table = Table(
                f"Added to a call, {pacing} (µs)",
                ("Call", "Contender", "Median", "p99", "CPU", "CPU in Redis"),
            )
            for case, is_async, subject in _cases():
                with lineup(server.url, is_async, **subject) as contenders:
                    figures = added(race(contenders, is_async, pace.shortened(quick), store_cpu))
                for name, each in figures.items():
                    table.add(case, name, *map(micros, each))
                mine, theirs = figures[OURS], figures[HAND_BUILT]
                name = f"{case}, {pacing}, of hand-built"
                goals.share(f"Time: {name}", mine.median, theirs.median, time_goal)
                goals.share(f"CPU: {name}", mine.cpu, theirs.cpu, cpu_goal)
            yield table
    yield goals


def _cases():
    for is_async in (False, True):
        yield f"decorator, {mode(is_async)}", is_async, {"function": workload.instant(is_async)}
    for is_async in (False, True):
        yield f"OpenAI, {mode(is_async)}", is_async, {"client": workload.openai_client(is_async)}
