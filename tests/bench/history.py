"""The history at size: the writer, every page and report, and an export's memory.

For another database, which must be empty: `python -m tests.bench.history CALLS URL`.
"""

import gc
import os
import random
import sys
import tempfile
import time
import tracemalloc
from datetime import UTC, datetime, timedelta
from itertools import islice

from starlette.testclient import TestClient

from budgets import Usage
from resilience import Stack
from resilience.core.clock import Clock
from resilience.core.records import AttemptRecord, CallRecord, RunRecord
from resilience.history.export import export
from resilience.history.writer import open_writer
from resilience.ops.dashboard import dashboard_app
from tests.bench.report import Goals, Table

MODELS = ("gpt-4o", "gpt-4o-mini", "claude-sonnet-4-6", "gemini-2.5-flash")
DAYS, TENANTS, BATCH = 90, 1000, 2500


def attempt(model, started, luck):
    made = AttemptRecord(model, "openai", "api.openai.com", started)
    made.usage = Usage(luck.randint(100, 4000), luck.randint(10, 800))
    made.cost_attos = made.usage.input_tokens * 25 * 10**11, made.usage.output_tokens * 10**13
    made.duration_ms, made.held_attos = luck.lognormvariate(7, 0.6), 10**17
    made.response_model, made.finish_reason = model, "stop"
    made.request_id = f"req_{luck.getrandbits(128):032x}"
    return made


def varied_calls(count):
    luck, now, run = random.Random(1), time.time(), None
    for n in range(count):
        started, agent = now - DAYS * 86400 * (1 - n / count), luck.randrange(8)
        labels = {
            "tenant": f"tenant-{int(TENANTS * luck.random() ** 3)}",
            "agent": f"agent-{agent}",
            "version": str(1 + 3 * n // count),
        }
        call = CallRecord(MODELS[(agent + (luck.random() < 0.3)) % 4], labels, started)
        if luck.random() < 0.1:
            failed = attempt(MODELS[0], started, luck)
            failed.error_class, failed.error_kind, failed.error = "Timeout", "timeout", "Timeout"
            if luck.random() < 0.8:
                failed.usage, failed.cost_attos = None, (0, 0)
            call.attempts.append(failed)
        call.attempts.append(attempt(call.model, started, luck))
        call.status = "success" if luck.random() < 0.98 else "error"
        call.chosen_model, call.duration_ms = call.model, call.attempts[-1].duration_ms
        if luck.random() < 0.3:
            call.streaming, call.time_to_first_token_ms = True, call.duration_ms / 4
        if n % 1000 == 0:
            run = RunRecord("job", labels, None, started)
            run.run_id, run.status = run.id, "success"
            yield run
        if n % 1000 < 100:
            call.nest_in(run)
        yield call


def write(url, records, namespace="default"):
    """The seconds, and the CPU seconds, that the writer takes."""
    writer, wall, cpu = open_writer(url, namespace, Clock()), 0, 0
    while batch := list(islice(records, BATCH)):
        began = time.perf_counter(), time.process_time()
        writer.handle(batch)
        writer.flush()
        wall += time.perf_counter() - began[0]
        cpu += time.process_time() - began[1]
    writer.close()
    assert not writer.dropped
    return wall, cpu


def questions(stack):
    history, now = stack.history, datetime.now(UTC)
    quarter, newest = history.last_days(DAYS), history.latest(1)[0]
    run = history.events("run", 1)[0]
    client = TestClient(dashboard_app(stack, authorize=lambda request: True))
    pages = (
        *("/?period=today", "/?period=7d", "/?period=30d", "/?period=90d", "/calls", "/runs"),
        *("/calls?tenant=tenant-999&status=error", "/calls?agent=nobody", "/calls?min_cost=0.03"),
        *("/calls?min_duration=1", "/agents?period=90d", "/agent?name=agent-1&period=90d"),
        *("/budgets", "/breakers"),
    )
    odd = history.between(now - timedelta(days=44, minutes=7), now - timedelta(minutes=95))
    return {
        **{f"page {path}": lambda path=path: client.get(path).raise_for_status() for path in pages},
        "page of a call": lambda: client.get(f"/trace/{newest.id}").raise_for_status(),
        "page of a run": lambda: client.get(f"/trace/{run.id}").raise_for_status(),
        "summary": quarter.summary,
        "summary between two moments": odd.summary,
        "daily": history.daily,
        **{
            f"cost by {by}": lambda by=by: history.cost_by(by)
            for by in ("agent", "model", "tenant")
        },
        "one tenant's cost by model": lambda: quarter.tenant("tenant-0").cost_by("model"),
        "one agent's cost by tenant": lambda: quarter.agent("agent-1").cost_by("tenant"),
        "slow calls' cost by agent": lambda: quarter.slow().cost_by("agent"),
        "agent": lambda: history.agent_report("agent-1"),
        "two versions": lambda: history.compare("agent-1", 1, 2),
        "trend by day": quarter.trend,
        "trend by hour": lambda: history.last_days(7).trend("hour"),
        "streaming rate": history.streaming_rate,
        "time to first token": history.time_to_first_token,
    }


def timed(question):
    """The median of three, in milliseconds."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        question()
        times.append((time.perf_counter() - began) * 1000)
    return sorted(times)[1]


def export_memory(history, count):
    """The most bytes that an export of this many calls has in use."""
    gc.collect()
    tracemalloc.start()
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        assert export(islice(history, count), nowhere, "csv", False) == count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(count, url, goals):
    """Every figure, for a history of `count` calls."""
    wall, cpu = write(url, varied_calls(count))
    rate, size = count / wall, f"{count:,} calls"
    with Stack(store="memory://", history=url, namespace="default") as stack:
        assert stack.history.count() == count
        times = {name: timed(question) for name, question in questions(stack).items()}
        few, many = (export_memory(stack.history, count // part) / 1e6 for part in (100, 10))
    slowest = max(times.values())
    goals.check(f"Writer, {size}", "≥ 5,000 a second", f"{rate:,.0f}", rate >= 5000)
    goals.check(f"Slowest page or report, {size}", "< 500 ms", f"{slowest:,.0f} ms", slowest < 500)
    return {
        "Writer's CPU for a call": f"{cpu / count * 1e6:.0f} µs",
        "Memory to export 1% of the calls, and 10%": f"{few:.1f} MB, {many:.1f} MB",
        **{name[0].upper() + name[1:]: f"{taken:,.0f} ms" for name, taken in times.items()},
    }


def tables(title, urls):
    """`urls` has an empty database for each number of calls."""
    goals, table = Goals(), Table(title, ("Figure", *(f"{count:,} calls" for count in urls)))
    columns = [measure(count, url, goals) for count, url in urls.items()]
    for name in columns[0]:
        table.add(name, *(column[name] for column in columns))
    return table, goals


def run(quick):
    with tempfile.TemporaryDirectory() as folder:
        sizes = (100_000,) if quick else (100_000, 1_000_000)
        yield from tables("History in SQLite", {n: f"sqlite:///{folder}/{n}.db" for n in sizes})


if __name__ == "__main__":
    print(*tables("History", {int(sys.argv[1]): sys.argv[2]}), sep="\n\n")
