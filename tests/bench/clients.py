"""What the stack adds to each client's calls."""

from tests.bench import ours
from tests.bench.lineup import BARE, OURS
from tests.bench.network import provider_process
from tests.bench.report import Table, micros, mode
from tests.bench.sdks import SDKS, pair
from tests.bench.timing import Pace, race
from tests.servers import RedisServer

# Short turns, since a bare call's time drifts by more than the stack adds.
PACE = Pace(turns=10, seconds=0.05)


def run(quick):
    table = Table(
        "Each client, back to back on Redis: median (µs)",
        ("Client", "Bare, 1 kB", "Added, 1 kB", "Bare, 1 MB", "Added, 1 MB"),
    )
    with RedisServer() as server, provider_process() as provider:
        for name, sdk in SDKS.items():
            for is_async in sdk.modes:
                cells = []
                for size in (1000, 1_000_000):
                    with (
                        ours.full_stack(server.url) as stack,
                        pair(stack, sdk, is_async, provider, size) as contenders,
                    ):
                        figures = race(contenders, is_async, PACE.shortened(quick))
                    cells += [figures[BARE].median, figures[OURS].over(figures[BARE]).median]
                table.add(f"{name}, {mode(is_async)}", *map(micros, cells))
    yield table
