"""Time and memory to load each contender, in a new process that has loaded the OpenAI SDK."""

import statistics
import subprocess
import sys

from tests.bench.lineup import HAND_BUILT, OURS, ROUTER
from tests.bench.report import Goals, Table

BUILD = (
    "from resilience import *; "
    "stack = Stack(Fallback('gpt-4o-mini'), Retry(), Breaker(), RateLimit(rpm=99), Budget(daily=9))"
)
FIRST_CALL = "stack(model='gpt-4o')(lambda: report_usage(Usage(10, 5)))(); stack.flush()"
STATEMENTS = {
    OURS: "from resilience import Stack",
    f"{OURS}, with a client wrapped": f"{BUILD}; stack.wrap(client)",
    # What the import puts off: the prices, the store, and the history's SQLAlchemy.
    f"{OURS}, with a first call stored": f"{BUILD}; stack.wrap(client); {FIRST_CALL}",
    HAND_BUILT: "import limits, prometheus_client, pybreaker, redis, tenacity",
    ROUTER: "from litellm import Router",
}
# ps gives the present size. The peak that getrusage gives is inherited from the parent process.
PROGRAM = """
import os, subprocess, time, openai
client = openai.OpenAI(api_key="key")
client.chat.completions
size = lambda: int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
before, start = size(), time.perf_counter()
{}
print(time.perf_counter() - start, (size() - before) / 1000)
"""


def run(quick):
    samples = {name: [] for name in STATEMENTS}
    for _ in range(1 if quick else 3):
        for name, statement in STATEMENTS.items():
            output = subprocess.check_output([sys.executable, "-c", PROGRAM.format(statement)])
            samples[name].append([float(word) for word in output.split()])
    table, goals = Table("Import, over the SDK alone", ("Contender", "Seconds", "MB")), Goals()
    seconds, size = {}, {}
    for name, each in samples.items():
        seconds[name], size[name] = map(statistics.median, zip(*each, strict=True))
        table.add(name, f"{seconds[name]:.2f}", f"{size[name]:.0f}")
    goals.share("Import time, of Router", seconds[OURS], seconds[ROUTER], 1 / 10)
    goals.share("Import memory, of Router", size[OURS], size[ROUTER], 1 / 4)
    yield table
    yield goals
