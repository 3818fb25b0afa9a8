"""Beside litellm's Router, over real connections to a provider in another process."""

from functools import partial

import litellm

from tests.bench import litellm_router, ours, workload
from tests.bench.lineup import EMBEDDED, OURS, ROUTER, added, lineup, without
from tests.bench.network import provider_process, proxy
from tests.bench.report import Goals, Table, micros, mode
from tests.bench.timing import SPACED, Pace, race
from tests.servers import RedisServer

# Short turns, since the bare call's time drifts by more than a wrapped client adds.
PACE = Pace(turns=15, seconds=0.1)
LITELLM, COMPLETION = "litellm alone", "stack.completion"


def run(quick):
    goals = Goals()
    with RedisServer() as server, provider_process() as provider, proxy(server, 0.001) as far:
        for setting, url, pace, its_goals in (
            ("back to back", server.url, PACE, goals),
            ("15 ms apart", server.url, SPACED, None),
            ("Redis 1 ms away", far.url, PACE._replace(turns=8), None),
        ):
            table = Table(
                f"Added to the bare OpenAI SDK, {setting} (µs)",
                ("Call", "Contender", "Median", "p99", "CPU"),
            )
            for is_async in (False, True):
                extra = added(_race(url, provider, is_async, pace.shortened(quick)))
                for name, each in extra.items():
                    table.add(mode(is_async), name, *map(micros, each[:3]))
                if its_goals is not None:
                    _judge(its_goals, extra, f"{mode(is_async)}, {setting}")
            yield table
    yield goals


def _judge(goals, extra, case):
    routed, alone = extra[ROUTER].median, extra[LITELLM].median
    goals.share(f"Wrapped client, {case}, of Router", extra[OURS].median, routed, 1 / 50)
    figure = f"stack.completion over litellm, {case}, of Router over litellm"
    goals.share(figure, extra[COMPLETION].median - alone, routed - alone, 1 / 10)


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
