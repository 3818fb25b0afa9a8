"""A budget for each of very many tenants."""

import json
import random
import subprocess
import sys
import time
from itertools import cycle

from prometheus_client import generate_latest

from resilience import context, fleet_registry
from tests.bench import ours, workload
from tests.bench.report import Goals, Table, micros, millis
from tests.bench.timing import Contender, Pace, race
from tests.servers import RedisServer

FEW = 10
PACE = Pace(turns=6, seconds=0.2)


def run(quick):
    many = 2000 if quick else 100_000
    slow_log = ("--slowlog-log-slower-than", 200, "--slowlog-max-len", 1_000_000)
    with (
        RedisServer(*slow_log) as server,
        server.client() as redis,
        ours.full_stack(server.url, name="few") as small,
        ours.full_stack(server.url, name="many") as large,
    ):
        empty = redis.info("memory")["used_memory"]
        contenders = {FEW: _calling(small, FEW), many: _calling(large, many)}
        size = (redis.info("memory")["used_memory"] - empty) / many
        figures = race(contenders, False, PACE.shortened(quick))
        start = time.perf_counter()
        command = ("budgets", "top", "--json", "--store", server.url, "--namespace", "many")
        top = json.loads(
            subprocess.check_output([sys.executable, "-m", "resilience.ops", *command])
        )
        top_seconds = time.perf_counter() - start
        assert len(top) == 10, top
        generate_latest(fleet_registry(large, top=10))
        slow = [entry["duration"] / 1e6 for entry in redis.slowlog_get(-1)]
    table, goals = Table("A budget for each tenant", ("Figure", "Measured")), Goals()
    for count, each in figures.items():
        table.add(f"Added to a decorated call, {count:,} tenants", f"{micros(each.median)} µs")
    table.add("Redis memory for each tenant", f"{size:,.0f} bytes")
    table.add("Commands that held Redis for over 10 ms", sum(each > 0.01 for each in slow))
    longest = max(slow, default=0)
    ratio = figures[many].median / figures[FEW].median
    goals.check(
        f"A call with {many:,} tenants, of one with {FEW}",
        "100%, within 5",
        f"{ratio:.1%}",
        ratio <= 1.05,
    )
    goals.check("`budgets top`, start-up included", "< 1 s", millis(top_seconds), top_seconds < 1)
    goals.check("Longest command in Redis's SLOWLOG", "≤ 10 ms", millis(longest), longest <= 0.01)
    yield table
    yield goals


def _calling(stack, count):
    """Each tenant has made a call, and they go on taking turns."""
    ask, request = stack(workload.instant(False)), workload.request()
    tenants = cycle(f"tenant-{n}" for n in random.Random(0).sample(range(count), count))

    def call():
        with context(tenant=next(tenants)):
            ask(**request)

    for _ in range(count):
        call()
    stack.flush()
    return Contender(call, stack.flush)
