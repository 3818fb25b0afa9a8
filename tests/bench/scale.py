"""How many calls one Redis can admit and settle."""

import os
import time
from multiprocessing import get_context

from tests.bench import ours, workload
from tests.bench.report import Table, micros
from tests.bench.timing import redis_cpu, warm_up
from tests.processes import run_in_processes
from tests.servers import RedisServer

# A worker with few calls has no next admission for a settlement to ride on.
SETTLEMENTS = {"ride on the next admission": True, "sent on their own": False}


def run(quick):
    seconds, processes = 0.5 if quick else 2.5, min(2 * os.cpu_count(), 32)
    table = Table(
        f"One Redis, called flat out by {processes} processes in one namespace",
        ("Settlements", "Calls per second here", "CPU in Redis (µs)", "Per second on a whole core"),
    )
    for title, background in SETTLEMENTS.items():
        with RedisServer() as server, server.client() as redis:
            before, ready = redis_cpu(redis), get_context("fork").Barrier(processes, timeout=60)
            counts = run_in_processes(_work, processes, server.url, background, seconds, ready)
            each = (redis_cpu(redis) - before) / sum(counts)
        table.add(title, f"{sum(counts) / seconds:,.0f}", micros(each), f"{1 / each:,.0f}")
    yield table


def _work(_, url, background, seconds, ready):
    with ours.full_stack(url, name="fleet", background=background) as stack:
        contender = ours.contender(stack, stack(workload.instant(False)), False, workload.request())
        warm_up(contender, False)
        # Else those that start first would have the machine to themselves.
        ready.wait()
        count, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            contender.call()
            count += 1
    return count
