"""What each contender does when things go wrong. The provider counts, not the contender."""

import asyncio
import multiprocessing
import os
import signal
import statistics
import time
from functools import partial

from resilience.testing import FakeProvider, Reply
from tests.bench.report import Table, millis
from tests.bench.settings import Limits
from tests.bench.timing import complete
from tests.bench.workers import WORKERS
from tests.bench.workload import CALL_COST, MODEL
from tests.processes import run_in_processes
from tests.servers import RedisServer

PROCESSES, TASKS = 4, 10
CALLS_IN_CAP = 50
COOLDOWN, STREAMS = 4, 5

_USAGE = {"input_tokens": 250, "output_tokens": 50}
REPLIES = {
    "quick": Reply(**_USAGE),
    "slow": Reply(delay=0.2, **_USAGE),
    "probe": Reply(delay=1, **_USAGE),
    "stream": Reply(chunks=20, chunk_delay=0.01, **_USAGE),
    "fail": Reply(status=500),
}


def run(quick):
    trials = {
        f"Calls billed under a cap that pays for {CALLS_IN_CAP}": billed_under_cap,
        f"Of {PROCESSES * TASKS} calls at once: sent in a cooldown, probes after it": probes,
        "Requests for a failing call, with 3 attempts": requests_per_failure,
        f"Whole streams charged, of {STREAMS}": partial(streams_charged, abandon=False),
        f"Abandoned streams charged, of {STREAMS}": partial(streams_charged, abandon=True),
        "Wait on a frozen Redis: first call, later calls": frozen_wait,
    }
    table = Table("When things go wrong", ("", *WORKERS))
    for title, trial in trials.items():
        table.add(title, *(outcome(trial, build) for build in WORKERS.values()))
    yield table


def outcome(trial, build):
    with RedisServer() as server, FakeProvider() as provider:
        provider.always(REPLIES["quick"])
        provider.always(MODEL, lambda request: REPLIES[_word(request)])

        def fleet(work, limits, count=PROCESSES):
            def process(_):
                with build(server.url, provider, limits) as worker:
                    return complete(work(worker))

            return run_in_processes(process, count, timeout=90)

        return trial(fleet, provider, server)


def _word(request):
    return request.body["messages"][0]["content"].split()[0]


def billed_under_cap(fleet, provider, server):
    async def until_refused(worker):
        for _ in range(20):
            if not await worker.succeeds("slow"):
                break

    async def work(worker):
        await asyncio.gather(*(until_refused(worker) for _ in range(TASKS)))

    fleet(work, Limits(daily=round(CALL_COST * CALLS_IN_CAP, 6), fallbacks=()))
    return provider.billed()


def probes(fleet, provider, server):
    """A probe is a request to a model that was failing, before any has been answered."""
    together = multiprocessing.get_context("fork").Barrier(PROCESSES, timeout=60)

    async def work(worker):
        await worker.at_once(TASKS, "fail")
        await asyncio.to_thread(together.wait)
        await asyncio.gather(worker.at_once(TASKS, "quick"), asyncio.sleep(COOLDOWN + 0.2))
        await worker.at_once(TASKS, "probe")

    fleet(work, Limits(cooldown=COOLDOWN))
    early, late = (
        [each.time for each in provider.requests if each.model == MODEL and _word(each) == word]
        for word in ("quick", "probe")
    )
    return f"{len(early)}, {sum(each < late[0] + REPLIES['probe'].delay for each in late)}"


def requests_per_failure(fleet, provider, server):
    fleet(lambda worker: worker.succeeds("fail"), Limits(fallbacks=()), count=1)
    return provider.count()


def streams_charged(fleet, provider, server, abandon):
    async def work(worker):
        totals = {await worker.spent()}
        for _ in range(STREAMS):
            options = {"stream": True, "stream_options": {"include_usage": True}}
            stream = await worker.start("stream", **options)
            read = 0
            async for _ in stream:
                if (read := read + 1) == 5 and abandon:
                    break
            await stream.aclose()
            totals.add(await worker.spent())
        return len(totals) - 1

    return fleet(work, Limits(), count=1)[0]


def frozen_wait(fleet, provider, server):
    async def work(worker):
        await worker.start("quick")
        await worker.spent()
        waits = []
        os.kill(server.pid, signal.SIGSTOP)
        try:
            for _ in range(8):
                start = time.perf_counter()
                passed = await worker.succeeds("quick")
                waits.append(time.perf_counter() - start)
        finally:
            os.kill(server.pid, signal.SIGCONT)
        later = statistics.median(waits[1:])
        return f"{millis(waits[0])}, {millis(later)} ({'sent' if passed else 'refused'})"

    return fleet(work, Limits(redis_timeout=0.25), count=1)[0]
