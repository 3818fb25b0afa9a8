"""Where the time of one call goes, beside what the goal leaves for it."""

import cProfile
import pstats
from collections import Counter
from contextlib import closing
from pathlib import Path

from resilience.core.port import BLOCKING, drive
from resilience.store.base import Script
from resilience.store.urls import open_store
from tests.bench import workload
from tests.bench.lineup import EMBEDDED, HAND_BUILT, OURS, added, lineup, without
from tests.bench.report import Table, micros, percent
from tests.bench.timing import BACK_TO_BACK, Contender, race
from tests.servers import RedisServer

ROOT = Path(__file__).parents[2]
EMPTY = "an empty script"
JOBS = {
    "resilience/engine": "the attempt, its hold and its timing",
    "resilience/clients": "sizing the request, reading the reply",
    "resilience/core": "calls, records and labels",
    "resilience/store": "leases and the store's protocol",
    "resilience/middleware": "Timeout, Fallback and Retry",
    "resilience/gates": "the plan for the gates",
    "budgets": "prices",
}
OTHER = "the decorator, and queueing the record"


def run(quick):
    with (
        RedisServer() as server,
        server.client() as redis,
        closing(open_store(server.url, 1)) as store,
        lineup(server.url, False, function=workload.instant(False)) as contenders,
    ):
        nothing = Script("return 1", redis.script_load("return 1"))
        contenders = without(contenders, EMBEDDED)
        contenders[EMPTY] = Contender(lambda: drive(store.run(BLOCKING, nothing, "key", ())))
        extra = added(race(contenders, False, BACK_TO_BACK.shortened(quick)))
        calls = 200 if quick else 5000
        script, commands = _in_redis(redis, contenders[OURS].call, calls)
        shares = _in_python(contenders[OURS].call, calls)
    total, trip = extra[OURS].median, extra[EMPTY].median
    python = total - trip - script
    parts = {
        "A round trip with an empty script": trip,
        f"Our script, with its {commands:.0f} commands": script,
        **{f"Python: {job}": python * share for job, share in shares},
        "All": total,
        "A fifth of hand-built": extra[HAND_BUILT].median / 5,
    }
    table = Table("A decorated sync call, back to back on Redis", ("Part", "µs", "Share"))
    for part, seconds in parts.items():
        table.add(part, micros(seconds), percent(seconds, total))
    yield table


def _in_redis(redis, call, calls):
    """For each script: its seconds, and how many commands it runs."""
    redis.config_resetstat()
    for _ in range(calls):
        call()
    stats = redis.info("commandstats")
    script = stats.pop("cmdstat_evalsha")
    commands = sum(each["calls"] for each in stats.values())
    return script["usec_per_call"] / 1e6, commands / script["calls"]


def _in_python(call, calls):
    """Each job's share of the time in our own functions, largest first."""
    with cProfile.Profile() as profile:
        for _ in range(calls):
            call()
    seconds = Counter()
    for (file, *_), (_, _, own, *_) in pstats.Stats(profile).stats.items():
        if any(Path(file).is_relative_to(ROOT / name) for name in ("resilience", "budgets")):
            jobs = (job for folder, job in JOBS.items() if Path(file).is_relative_to(ROOT / folder))
            seconds[next(jobs, OTHER)] += own
    return [(job, own / seconds.total()) for job, own in seconds.most_common()]
