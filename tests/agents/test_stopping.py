"""What workflows spend, keep and leave behind when they stop early, nested ones included."""

import asyncio
import queue
import threading
import time
from decimal import Decimal

import pytest

from resilience import Budget, DeadlineExceededError, Price, Usage, report_usage
from resilience.agents import parallel, pipeline, plan
from resilience.testing import Reply

CENT = Usage(output_tokens=1000)
PRICES = {"gpt-4o": Price(input=0, output=10)}
HELLO = "Hello from the fake provider."


def ask(client):
    return client.responses.create(model="gpt-4o", input="Hi", max_output_tokens=1000)


@pytest.fixture
def release():
    """An event that stalled steps wait for."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def late_spender(provider, release):
    """A step that makes a call once it is released, and puts the outcome in its `outcomes`."""
    client = provider.openai()

    def step(_):
        step.began.set()
        release.wait(30)
        try:
            step.outcomes.put(ask(client))
        except DeadlineExceededError as error:
            step.outcomes.put(error)

    step.began, step.outcomes = threading.Event(), queue.Queue()
    return step


@pytest.mark.parametrize("kind", ["agent", "async", "decorated"])
def test_calls_of_a_cent_use_a_cap_of_ten_cents_to_its_end(
    make_stack, agent, provider, start, kind
):
    stack, billed = make_stack(Budget(daily=1), prices=PRICES), []
    provider.always(Reply(output_tokens=1000, delay=0.05))

    async def awaits(_):
        async with provider.async_openai() as client:
            return await ask(client)

    @stack(model="gpt-4o", estimate=CENT)
    def decorated(text):
        billed.append(text)
        report_usage(CENT)

    branch = {"agent": agent("A", max_tokens=1000), "async": awaits, "decorated": decorated}[kind]
    result = start(parallel({f"b{n}": branch for n in range(30)}, stack=stack, max_cost=0.10), "x")

    assert provider.billed() + len(billed) == len(result.content) == 10
    assert result.total_cost == stack.budgets.status()[0].spent == Decimal("0.10")


def test_a_cap_that_a_nested_workflow_meets_stops_the_plan(make_stack, agent, provider, start):
    provider.always(Reply(output_tokens=1000))
    steps = {"fan": parallel([agent("A", max_tokens=1000)] * 6), "next": len}
    flow = plan(steps, assemble=dict, stack=make_stack(prices=PRICES), max_cost=0.05)

    result = start(flow, "x")

    assert (result.stopped, result.steps["fan"].result.stopped) == ("max_cost", "max_cost")
    assert (len(result["fan"]), result.total_cost) == (4, Decimal("0.04"))
    assert "fan: completed (in part; A" in result["report"]
    assert "next: skipped (the cost cap was reached)" in result["report"]


def test_an_assembly_has_its_share_of_what_a_run_around_the_plan_has_left(
    make_stack, agent, provider, start
):
    provider.always(Reply(output_tokens=1000))
    work = agent("Work", max_tokens=1000)
    inner = plan([work] * 9, assemble=agent("Write", "report", max_tokens=1000))

    result = start(pipeline(*[work] * 5, inner, stack=make_stack(prices=PRICES), max_cost=0.1), "x")

    assert list(result.steps["plan"].result.results)[3:] == ["Work_4", "assemble"]
    assert (result.total_cost, result.stopped) == (Decimal("0.10"), "max_cost")


def test_a_nested_workflows_failed_branch_is_no_success(make_local_stack, start):
    flow = pipeline(parallel({"a": len, "b": int}), list, stack=make_local_stack())
    result = start(flow, "x")
    assert (result.content, result.status) == (["a"], "partial")


def test_a_nested_workflow_that_runs_out_of_time_keeps_what_finished(
    make_local_stack, start, release
):
    def stall(_):
        release.wait(30)

    steps = {
        "fan": parallel({"ok": lambda _: 1, "stall": stall}),
        "chain": pipeline({"ok": lambda _: 2, "stall": stall}),
    }
    result = start(plan(steps, step_timeout=0.5, stack=make_local_stack()))

    assert result.content == {"fan": {"ok": 1}}
    assert result.steps["chain"].result.results == {"ok": 2}


def test_giving_up_a_stalled_step_leaves_the_assembly_its_time(make_local_stack, start, release):
    stack = make_local_stack()

    def time_left(_):
        with stack.run("look") as run:
            return run.time_left

    flow = plan([lambda _: release.wait(30)], assemble=time_left, stack=stack, timeout=1)
    assert start(flow).content > 0


def test_a_stalled_assembly_is_given_up(make_local_stack, start, release):
    flow = plan([len], assemble=lambda _: release.wait(9), stack=make_local_stack(), timeout=0.3)
    with pytest.raises(DeadlineExceededError) as raised:
        start(flow)
    assert list(raised.value.result.results) == ["len"]


def test_a_cancel_reaches_the_steps_of_a_nested_workflow(make_local_stack, agent, provider, start):
    cancel = threading.Event()
    inner = pipeline({"first": agent("A"), "stop": lambda _: cancel.set(), "more": agent("B")})
    flow = plan([inner], assemble=pipeline(len, str), cancel=cancel, stack=make_local_stack())

    result = start(flow, "x")

    assert (result.stopped, provider.count()) == ("cancelled", 1)
    assert [step.status for step in result.steps.values()] == ["skipped", "completed"]
    assert result.steps["pipeline"].result.results["first"] == HELLO


async def test_a_thread_that_a_cancelled_task_leaves_spends_no_more(
    make_local_stack, provider, late_spender, release
):
    task = asyncio.create_task(pipeline(pipeline(late_spender), stack=make_local_stack()).acall())
    await asyncio.to_thread(late_spender.began.wait, 5)
    task.cancel()
    await asyncio.wait([task])
    release.set()

    assert isinstance(late_spender.outcomes.get(timeout=5), DeadlineExceededError)
    assert (provider.count(), asyncio.all_tasks()) == (0, {asyncio.current_task()})


def test_fail_fast_waits_for_no_slow_branch_which_spends_no_more(
    make_local_stack, provider, start, late_spender, release
):
    def fail(_):
        late_spender.began.wait(5)
        raise LookupError

    began = time.monotonic()
    with pytest.raises(LookupError) as raised:
        start(parallel([late_spender, fail], fail_fast=True, stack=make_local_stack()))
    release.set()

    assert time.monotonic() - began < 9
    assert isinstance(late_spender.outcomes.get(timeout=5), DeadlineExceededError)
    assert raised.value.result.steps["step"].summary == "step: skipped (another step failed)"
    assert provider.count() == 0
