import asyncio
import threading
import time
from collections import namedtuple
from dataclasses import make_dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

from resilience import (
    Budget,
    BudgetExceededError,
    Cache,
    DeadlineExceededError,
    Recorder,
    Usage,
)
from resilience.agents import InputError, UnknownRouteError, parallel, pipeline, plan, router
from resilience.testing import Reply

EACH = Decimal("0.000075")  # the fake provider's usual reply, from gpt-4o
EXACT = Usage(input_tokens=10, output_tokens=5)


class Choice(BaseModel):
    route: str
    confidence: float


def fail(_):
    raise LookupError("a secret")


async def shout(text):
    await asyncio.sleep(0)
    return text.upper()


def test_a_pipeline_of_every_kind_of_step_is_one_run(make_local_stack, agent, prompts, start):
    recorder = Recorder()
    stack = make_local_stack(sinks=[recorder])
    inner = pipeline(agent("Second"), str.split, name="inner")
    flow = pipeline(shout, agent("First"), lambda text: shout(text), inner, len, stack=stack)

    result = start(flow, "hi")

    assert prompts() == ["HI", "HELLO FROM THE FAKE PROVIDER."]
    assert (result.content, result.status, result.total_cost) == (5, "success", 2 * EACH)
    assert list(result.steps) == ["shout", "First", "step", "inner", "len"]
    assert result.steps["inner"].total_cost == result.steps["First"].result.total_cost == EACH
    assert {call.root_id for call in result.calls} == {result.record.id}
    assert [call.labels["step"] for call in result.calls] == ["First", "Second"]
    stack.flush()
    assert {event.name for event in recorder.events(kind="run")} == {"inner", "pipeline"}


def test_fields_fill_parameters_and_before_step_changes_an_input(
    make_local_stack, agent, provider, prompts, start
):
    provider.script(Reply(text='{"route": "a", "confidence": 1}'))

    def before_step(name, value, results):
        return results["Pick"].route * 2 if name == "Last" else None

    steps = agent("Pick", "a", "b", schema=Choice), agent("Next", "route"), agent("Last")
    start(pipeline(*steps, before_step=before_step, stack=make_local_stack()), a="1", b="2")

    assert prompts() == ["1|2", "a", "aa"]


def test_an_abort_raises_the_steps_error_with_what_finished(make_local_stack, agent, start):
    with pytest.raises(LookupError) as raised:
        start(pipeline(agent("First"), fail, agent("Last"), stack=make_local_stack()), "x")

    result = raised.value.result
    assert [step.summary for step in result.steps.values()] == [
        "First: completed",
        "fail: failed (LookupError)",
        "Last: skipped (another step failed)",
    ]
    assert (result.results, result.total_cost) == ({"First": "Hello from the fake provider."}, EACH)


def test_skip_hands_the_input_on(make_local_stack, start):
    flow = pipeline(shout, fail, list, on_step_failure="skip", stack=make_local_stack())
    result = start(flow, "ab")
    assert (result.content, result.status) == (["A", "B"], "partial")


def test_a_pipeline_stops_at_its_cap(make_local_stack, agent, start):
    steps = [agent("Same")] * 4
    with pytest.raises(BudgetExceededError) as raised:
        start(pipeline(*steps, stack=make_local_stack(estimate=EXACT), max_cost=2 * EACH), "x")

    result = raised.value.result
    assert (list(result.results), result.stopped) == (["Same", "Same_2"], "max_cost")
    assert result.total_cost == 2 * EACH


def test_a_pipeline_stops_at_its_deadline(make_local_stack, clock, start):
    flow = pipeline(
        shout, lambda _: clock.advance(9), len, stack=make_local_stack(clock=clock), timeout=5
    )
    with pytest.raises(DeadlineExceededError) as raised:
        start(flow, "x")
    assert raised.value.result.steps["len"].summary == "len: skipped (the time was up)"


@pytest.mark.parametrize("kind", ["agents", "functions"])
def test_30_branches_under_a_cap_worth_10_calls_bill_exactly_10(
    make_stack, agent, provider, start, kind
):
    stack, branch = make_stack(Budget(daily=1)), agent("Branch", max_tokens=1000)
    if kind == "functions":
        client = provider.openai()

        def branch(text):
            messages = [{"role": "user", "content": text}]
            return client.chat.completions.create(
                model="gpt-4o", messages=messages, max_tokens=1000
            )

    # Each call costs a cent, and holds a little more for its input until it has ended.
    provider.always(Reply(input_tokens=0, output_tokens=1000, delay=0.05))
    flow = parallel({f"b{n}": branch for n in range(30)}, stack=stack, max_cost=0.105)

    result = start(flow, "x")

    assert (provider.billed(), len(result.content)) == (10, 10)
    assert result.total_cost == stack.budgets.status()[0].spent == Decimal("0.10")
    assert (result.status, result.stopped) == ("partial", "max_cost")
    assert sum(isinstance(s.error, BudgetExceededError) for s in result.steps.values()) == 20


def test_100_identical_branches_send_one_request(make_local_stack, agent, provider, start):
    provider.always(Reply(delay=0.2))
    flow = parallel([agent("Same")] * 100, concurrency=100, stack=make_local_stack(Cache()))
    result = start(flow, "x")
    assert (provider.count(), len(result.content), result.total_cost) == (1, 100, EACH)


def test_concurrency_and_aggregate(make_local_stack, start):
    together, running, most = threading.Barrier(3, timeout=5), [], []

    def branch(number):
        running.append(None)
        together.wait()
        most.append(len(running))
        running.pop()
        return number

    def total(results):
        return sum(results.values())

    flow = parallel([branch] * 9 + [fail], concurrency=3, aggregate=total, stack=make_local_stack())
    result = start(flow, 2)

    assert (result.content, result.status, max(most)) == (18, "partial", 3)


def test_fail_fast_starts_nothing_more(make_local_stack, start):
    flow = parallel([shout, fail, len], fail_fast=True, concurrency=1, stack=make_local_stack())
    with pytest.raises(LookupError) as raised:
        start(flow, "x")
    statuses = [step.status for step in raised.value.result.steps.values()]
    assert statuses == ["completed", "failed", "skipped"]


async def test_fail_fast_cancels_the_tasks_that_run(make_local_stack, agent, provider):
    provider.always(Reply(hang=True))
    stack = make_local_stack(Budget(daily=9))

    def fail_later(_):
        provider.wait_for_requests(1)
        raise LookupError

    with pytest.raises(LookupError) as raised:
        await parallel([agent("Slow"), fail_later], fail_fast=True, stack=stack).acall("x")

    assert raised.value.result.steps["Slow"].reason == "another step failed"
    assert raised.value.result.total_cost == stack.budgets.status()[0].spent > 0


def test_stalled_branches_are_given_up_at_the_deadline(make_local_stack, start):
    release = threading.Event()

    async def stall(_):
        await asyncio.sleep(30)

    steps = {"ok": shout, "blocks": lambda _: release.wait(30), "awaits": stall}
    began = time.monotonic()
    result = start(parallel(steps, timeout=0.2, stack=make_local_stack()), "x")
    release.set()

    assert time.monotonic() - began < 5
    assert (result.content, result.stopped) == ({"ok": "X"}, "timeout")
    assert [step.status for step in result.steps.values()] == ["completed", "failed", "failed"]


@pytest.mark.parametrize(
    ("route", "confidence", "taken"),
    [
        ("billing", 0.9, "billing"),
        ("Billing.", 0.7, "billing"),
        ("billing", 0.6, "other"),
        ("?", 1, "other"),
    ],
)
def test_a_router(make_local_stack, agent, provider, prompts, start, route, confidence, taken):
    provider.script(Reply(text=Choice(route=route, confidence=confidence).model_dump_json()))
    flow = router(
        agent("Pick", schema=Choice),
        {"billing": agent("Billing"), "other": agent("Other")},
        default="other",
        confidence_threshold=0.7,
        stack=make_local_stack(),
    )
    result = start(flow, "help")

    assert (result.route, result.calls[1].labels["agent"]) == (taken, taken.title())
    assert prompts() == ["help", "help"]


def test_an_unknown_route_with_no_default_is_named(make_local_stack, start):
    flow = router(lambda text: {"team": text}, {"a": shout}, field="team", stack=make_local_stack())
    assert start(flow, "a").content == "A"
    with pytest.raises(UnknownRouteError, match=r"chose 'b'\. The routes are a"):
        start(flow, "b")


@pytest.mark.parametrize("kind", [make_dataclass, namedtuple])
def test_a_verdict_may_be_a_dataclass_or_a_named_tuple(make_local_stack, kind):
    verdict = kind("Verdict", ["route"])
    result = router(verdict, {"a": verdict}, default=len, stack=make_local_stack())("a")
    assert (result.route, result["route"]) == ("a", "a")


def test_a_branch_that_awaits_something_cancelled_has_only_failed(make_local_stack, start):
    async def unlucky(_):
        raise asyncio.CancelledError

    result = start(parallel([unlucky, len], concurrency=1, stack=make_local_stack()), "x")
    assert [step.status for step in result.steps.values()] == ["failed", "completed"]


BAD = {
    "pipeline is empty": lambda a: pipeline(),
    "parallel is empty": lambda a: parallel({}),
    "router is empty": lambda a: router(len, {}),
    "not str \\(for 'b'\\)": lambda a: parallel({"b": "text"}),
    "no option 'max_costs'": lambda a: pipeline(len, max_costs=1),
    "default is 'c'": lambda a: router(len, {"b": len}, default="c"),
    "needs a default": lambda a: router(len, {"b": len}, confidence_threshold=0.5),
    "no field 'team'": lambda a: router(a("A", schema=Choice), {"b": len}, field="team"),
    "B needs the parameter 'y'": lambda a: parallel([a("A"), a("B", "x", "y")])("x"),
    "'y', which A does not give": lambda a: pipeline(a("A"), a("B", "x", "y"))("x"),
    "'z'": lambda a: router(a("A"), {"b": a("B", "x", "z")})("x"),
    "'q', which A does not give": lambda a: pipeline(a("A"), parallel([a("B", "p", "q")]))("x"),
    "'q', which neither": lambda a: plan([a("A"), pipeline(a("B", "p", "q"))])("x"),
    "'q', which parallel": lambda a: parallel({"p": a("A")}, aggregate=a("B", "p", "q"))("x"),
    "'late' must take one argument": lambda a: pipeline({"A": a("A"), "late": lambda: 1})("x"),
    "before_step cannot be": lambda a: pipeline(len, before_step=3),
    "is no number": lambda a: router(dict, {"b": len}, default="b", confidence_threshold=1)(
        route="b", confidence="high"
    ),
    "parameter 'tone'": lambda a: pipeline(a("A"))(text="x", tone="dry"),
    "B has no model": lambda a: pipeline(a("A"), pipeline(a("B", model=None)))("x"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_before_money_is_spent(agent, provider, resilience_store, message):
    with pytest.raises(InputError, match=message):
        BAD[message](agent)
    assert provider.count() == 0


def test_workflows_nest_64_deep_and_no_deeper(make_local_stack, start):
    flow, stack = shout, make_local_stack()
    for _ in range(64):
        flow = pipeline(flow, stack=stack)
    assert start(flow, "x").content == "X"
    with pytest.raises(ValueError, match="64 deep"):
        start(pipeline(flow), "x")
