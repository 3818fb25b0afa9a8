"""How added time grows with the prompt, which a hard budget must measure."""

import json
from functools import partial

from tests.bench import ours, workload
from tests.bench.report import Goals, Table, micros
from tests.bench.timing import Contender, Pace, race
from tests.bench.workload import ENGLISH, OTHER_SCRIPTS
from tests.servers import RedisServer

PACE = Pace(turns=4, seconds=0.08)
SIZES = {"1 kB": 1000, "100 kB": 100_000, "1 MB": 1_000_000}
SCRIPTS = {"ASCII": ENGLISH, "other scripts": OTHER_SCRIPTS}


def run(quick):
    goals = Goals()
    table = Table(
        "Added to a decorated call on Redis: median (µs)",
        ("Prompt", *SIZES, "`json.dumps` of 1 MB"),
    )
    with RedisServer() as server, ours.full_stack(server.url) as stack:
        ask = stack(workload.instant(False))
        for script, sample in SCRIPTS.items():
            for count in (1, 1000):
                contenders = {}
                for name, size in SIZES.items():
                    # Too small a prompt has no room for so many messages.
                    if size // count >= 100:
                        request = workload.request(workload.messages(size, count, sample))
                        contenders[name] = ours.contender(stack, ask, False, request)
                contenders["dumps"] = Contender(partial(json.dumps, request))
                figures = race(contenders, False, PACE.shortened(quick))
                case = f"{script}, {count:,} message{'s' * (count > 1)}"
                times = {name: micros(each.median) for name, each in figures.items()}
                table.add(case, *(times.get(name, "") for name in (*SIZES, "dumps")))
                figure = f"1 MB, {case}, of `json.dumps`"
                goals.share(figure, figures["1 MB"].median, figures["dumps"].median, 1 / 2)
    yield table
    yield goals
