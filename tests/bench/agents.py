"""What the cache, agents and workflows add to a call, through the OpenAI SDK with no network."""

import tempfile
from functools import partial

from resilience import Budget, Cache, Retry, Stack
from resilience.agents import Agent, parallel, pipeline, plan
from tests.bench.report import Table
from tests.bench.timing import BACK_TO_BACK, Contender, Pace, race
from tests.bench.workload import MAX_TOKENS, MODEL, NOWHERE, replaying, request
from tests.servers import RedisServer

REQUEST = request()
WHOLE_WORKFLOWS = Pace(turns=4, seconds=1.0)


def offline_client():
    return NOWHERE.openai(http_client=replaying(is_async=False))


def stack_on(store, *layers):
    return Stack(*layers, Retry(), Budget(daily=1_000_000), store=store, history=False)


def micros(seconds):
    return f"{seconds * 1e6:,.0f} µs"


def cache_hit(name, store, pace):
    with stack_on(store, Cache()) as cached, stack_on(store) as plain:
        calls = {
            stack: partial(stack.wrap(offline_client()).chat.completions.create, **REQUEST)
            for stack in (cached, plain)
        }
        figures = race({stack: Contender(call) for stack, call in calls.items()}, False, pace)
    value = f"{micros(figures[cached].median)}, against {micros(figures[plain].median)} uncached"
    return f"A cache hit, the SDK's own work included ({name})", value


def agent_call(store, pace):
    with stack_on(store) as shared:

        class Reader(Agent):
            stack, model, max_tokens = shared, MODEL, MAX_TOKENS
            params = {"client": offline_client()}
            user_prompt = "{text}"
            text: str

        contenders = {
            "agent": Contender(partial(Reader.call, REQUEST["messages"][0]["content"])),
            "plain": Contender(partial(shared.completion, **REQUEST, **Reader.params)),
        }
        # Short turns, since litellm's own time drifts by more than an agent adds.
        figures = race(contenders, False, Pace(pace.turns * 50, 0.01))
    added = figures["agent"].over(figures["plain"]).median
    return (
        "An agent's call over a plain one",
        f"{micros(added)}, on {micros(figures['plain'].median)}",
    )


def workflow_steps(kind, store, pace):
    create = offline_client().chat.completions.create
    # As many threads for both sizes, since more of them contend for the interpreter.
    options = {"max_cost": 1000, **({"concurrency": 10} if kind is parallel else {})}
    with stack_on(store) as stack:
        flows = {
            size: kind([lambda _: create(**REQUEST).id] * size, stack=stack, **options)
            for size in (10, 1000)
        }
        figures = race({n: Contender(flow, stack.flush) for n, flow in flows.items()}, False, pace)
    value = " and ".join(micros(figures[size].cpu / size) for size in flows)
    return f"CPU for a step and its call, in a {kind.__name__} of 10 and of 1,000 steps", value


def run(quick):
    calls, flows = BACK_TO_BACK.shortened(quick), WHOLE_WORKFLOWS.shortened(quick)
    with RedisServer() as server, tempfile.TemporaryDirectory() as folder:
        rows = [
            cache_hit("Redis", server.url, calls),
            cache_hit("embedded", f"sqlite:///{folder}/store.db", calls),
            agent_call(server.url, calls),
            *(workflow_steps(kind, server.url, flows) for kind in (pipeline, parallel, plan)),
        ]
    yield Table("Agents and the cache", ("Figure", "Measured"), rows)
