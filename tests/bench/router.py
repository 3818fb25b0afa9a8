"""Beside litellm's Router, over real connections to a provider in another process."""

from functools import partial

import litellm

from tests.bench import litellm_router, ours, workload
from tests.bench.lineup import BARE, EMBEDDED, OURS, ROUTER, lineup, without
from tests.bench.network import provider_process
from tests.bench.report import Goals, Table, micros, mode
from tests.bench.timing import Pace, race
from tests.servers import RedisServer

PACE = Pace(turns=6, seconds=0.25)
LITELLM, COMPLETION = "litellm alone", "stack.completion"


def run(quick):
    goals = Goals()
    table = Table(
        "Added to the bare OpenAI SDK, back to back (µs)",
        ("Call", "Contender", "Median", "p99", "CPU"),
    )
    with RedisServer() as server, provider_process() as provider:
        for is_async in (False, True):
            figures = _race(server.url, provider, is_async, PACE.shortened(quick))
            extra = {name: each.over(figures[BARE]) for name, each in figures.items()}
            for name, each in without(extra, BARE).items():
                table.add(mode(is_async), name, *map(micros, each[:3]))
            wrapped, routed = extra[OURS].median, extra[ROUTER].median
            goals.share(f"Wrapped client, {mode(is_async)}, of Router", wrapped, routed, 1 / 50)
            goals.share(
                f"stack.completion over litellm, {mode(is_async)}, of Router over litellm",
                extra[COMPLETION].median - extra[LITELLM].median,
                routed - extra[LITELLM].median,
                1 / 10,
            )
    yield table
    yield goals


def _race(url, provider, is_async, pace):
    client = (provider.async_openai if is_async else provider.openai)(max_retries=0)
    request = workload.request()
    direct = {**request, "api_base": provider.openai_url, "api_key": "key"}
    method = "acompletion" if is_async else "completion"
    with (
        lineup(url, is_async, client=client) as contenders,
        ours.full_stack(url) as stack,
        litellm_router.router(url, provider) as router,
    ):
        contenders = without(contenders, EMBEDDED)
        mine = ours.contender(stack, getattr(stack, method), is_async, direct)
        for name, call, flush in (
            (LITELLM, partial(getattr(litellm, method), **direct, max_retries=0), None),
            (COMPLETION, mine.call, stack.flush),
            (ROUTER, partial(getattr(router, method), **request), None),
        ):
            contenders[name] = litellm_router.contender(call, is_async, flush)
        return race(contenders, is_async, pace)
