"""What the stack adds to each chunk of a stream, and whether memory grows along one."""

import tracemalloc
from collections import deque
from itertools import islice

from resilience.testing import Reply
from tests.bench import ours, workload
from tests.bench.lineup import BARE, OURS
from tests.bench.network import provider_process
from tests.bench.report import Goals, Table, micros, mode, percent
from tests.bench.sdks import SDKS, pair
from tests.bench.timing import Pace, race
from tests.servers import RedisServer

SHORT = 10
# A long stream fills a turn, so the turns are its samples.
PACE = Pace(turns=11, seconds=0.03)


def run(quick):
    goals, shares = Goals(), {}
    table = Table(
        "Streams on Redis, read to the end: median (µs)",
        (
            *("Client", f"Added to {SHORT} chunks", "Chunks in a long one", "Added to it"),
            *("Bare, per chunk", "Added per chunk", "Share"),
        ),
    )
    with RedisServer() as server, provider_process(SHORT) as few:
        for name, sdk in SDKS.items():
            long = sdk.long_stream // (5 if quick else 1)
            with provider_process(long) as many:
                for is_async in sdk.modes:
                    bare_start, at_start = _race(server.url, sdk, is_async, few, SHORT, quick)
                    bare, extra = _race(server.url, sdk, is_async, many, long, quick)
                    case, along = f"{name}, {mode(is_async)}", extra - at_start
                    bare -= bare_start
                    totals = micros(at_start), f"{long:,}", micros(extra)
                    per_chunk = (micros(total / (long - SHORT), 2) for total in (bare, along))
                    table.add(case, *totals, *per_chunk, percent(along, bare))
                    shares[case] = along / bare
        growth = memory_growth(server.url, 10_000)
    worst = max(shares, key=shares.get)
    goals.share(f"Per chunk, of the SDK's own time, at worst ({worst})", shares[worst], 1, 0.05)
    # Keeping so much as a pointer for each chunk would take eight bytes.
    goals.check("Memory kept for each chunk, OpenAI", "< 1 byte", f"{growth:.2f}", growth < 1)
    yield table
    yield goals


def _race(url, sdk, is_async, provider, chunks, quick):
    """The bare client's time for a stream, and what ours adds."""
    with ours.full_stack(url) as stack, pair(stack, sdk, is_async, provider, chunks=chunks) as both:
        figures = race(both, is_async, PACE.shortened(quick))
    return figures[BARE].median, figures[OURS].over(figures[BARE]).median


def memory_growth(url, chunks):
    """Bytes per chunk, over the last four fifths of a stream, beyond the bare SDK's."""
    client = workload.openai_client(False, Reply(chunks=chunks))
    request = workload.request(
        max_tokens=chunks, stream=True, stream_options={"include_usage": True}
    )

    def growth(create):
        tracemalloc.start()
        try:
            with create(**request) as stream:
                sizes = []
                for count in (chunks // 5, chunks * 4 // 5):
                    deque(islice(stream, count), maxlen=0)
                    stack.flush()
                    sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
        return (sizes[1] - sizes[0]) / (chunks * 4 // 5)

    with ours.full_stack(url) as stack:
        guarded = ours.labelled(stack.wrap(client).chat.completions.create, False)
        deque(guarded(**request), maxlen=0)
        return growth(guarded) - growth(client.chat.completions.create)
