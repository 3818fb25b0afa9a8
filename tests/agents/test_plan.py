import asyncio
import queue
import threading
import time
from decimal import Decimal

import pytest

from resilience import Budget, DeadlineExceededError, Fallback, Recorder, Retry, Usage
from resilience.agents import InputError, Step, plan, tool
from resilience.testing import Reply

EACH = Decimal("0.000075")
HELLO = "Hello from the fake provider."


def statuses(result):
    return [step.status for step in result.steps.values()]


@pytest.mark.parametrize("limit", ["step_timeout", "timeout"])
def test_a_plan_with_a_stalled_step_ends_on_time_and_its_trace_sums_to_the_ledger(
    make_stack, agent, provider, prompts, start, limit, tmp_path
):
    history = f"sqlite:///{tmp_path}/history.db"
    stack = make_stack(Fallback("gpt-4.1"), Retry(attempts=9), Budget(daily=9), history=history)
    provider.always("gpt-4o-mini", Reply(chunks=9, stall_after=2, keep_alive=0.05))
    steps = {
        "facts": agent("Facts"),
        "stalls": agent("Stalls", "facts", model="gpt-4o-mini", streaming=True),
        "uses": agent("Uses", "stalls"),
    }
    writer = agent("Writer", "facts", "stalls")
    start(plan([agent("Warm", streaming=True)], stack=make_stack(namespace="warm")), "x")
    flow = plan(
        steps, assemble=writer, stack=stack, reserve=0.75, **{limit: 4 if limit == "timeout" else 1}
    )

    began = time.monotonic()
    result = start(flow, "x")

    assert 1 <= time.monotonic() - began < 4
    assert statuses(result) == ["completed", "failed", "skipped", "completed"]
    assert (result.status, result.content) == ("partial", HELLO)
    assert prompts()[-1].startswith(f"{HELLO}|stalls: failed (")
    stack.flush()
    trace, ledger = stack.history.trace(result.record.id), stack.budgets.status()[0]
    assert [node.kind for _, node in trace.walk() if node.kind == "run"] == ["run"]
    assert (trace.calls, trace.certainty) == (3, "estimated")
    assert trace.cost == result.total_cost == ledger.spent > 2 * EACH
    assert ledger.held == 0


def test_the_assembly_runs_on_the_money_kept_for_it(make_stack, agent, provider, start):
    stack = make_stack(estimate=Usage(input_tokens=10, output_tokens=5))
    flow = plan(
        [agent("Work")] * 6, assemble=agent("Write", "report"), stack=stack, max_cost=5 * EACH
    )

    result = start(flow, "x")

    assert statuses(result) == ["completed"] * 4 + ["failed", "skipped", "completed"]
    assert (result.stopped, result.total_cost, provider.billed()) == ("max_cost", 5 * EACH, 5)
    told = provider.requests[-1].body["messages"][0]["content"]
    assert "Work_6: skipped (the cost cap was reached)" in told


def test_progress_is_reported_and_stored_and_a_cancel_skips_the_rest(make_local_stack, start):
    recorder, cancel, events = Recorder(), threading.Event(), []
    stack = make_local_stack(sinks=[recorder])

    def on_event(event):
        events.append((event.step, event.status))
        raise RuntimeError("An observer must not fail the plan.")

    steps = {
        "a": lambda state: state.input + 1,
        "b": lambda state: cancel.set() or state["a"] * 10,
        "c": lambda state: 1 / 0,
    }
    flow = plan(
        steps,
        assemble=lambda s: (s.results, s.skipped),
        cancel=cancel,
        on_event=on_event,
        stack=stack,
    )
    result = start(flow, 1)

    assert result.content == ({"a": 2, "b": 20}, {"c": "the workflow was cancelled"})
    assert events == [
        *((name, "pending") for name in "abc"),
        *((name, status) for name in "ab" for status in ("in_progress", "completed")),
        *(("c", "skipped"), ("assemble", "in_progress"), ("assemble", "completed")),
    ]
    stack.flush()
    assert [(each.name, each.data["status"]) for each in recorder.events(kind="state")] == events


def test_a_status_rests_on_the_records_and_not_on_the_steps_account(
    make_local_stack, agent, provider, start
):
    @tool
    def send(works):
        if not works:
            raise ConnectionError

    def claims(action):
        def step(_):
            try:
                action()
            except Exception:
                pass
            return "All done!"

        return step

    ask = agent("Ask", retries=0)
    provider.script(Reply(status=500), Reply(finish_reason="length"))
    steps = {
        "sent": Step(claims(lambda: send(True)), requires=[send]),
        "never": Step(claims(list), requires="send"),
        "broke": claims(lambda: send(False)),
        "hid": claims(lambda: ask.call("x")),
        "cut": ask,
    }
    result = start(plan(steps, stack=make_local_stack()), "x")

    assert result.content == {"sent": "All done!"}
    assert [step.reason for step in result.steps.values()] == [
        None,
        "the tool send did not succeed",
        "the tool send raised ConnectionError",
        "its last call failed with InternalServerError 500 server_error",
        "its last reply was cut at its output limit",
    ]


def test_stalled_code_is_given_up_and_can_spend_no_more(make_local_stack, provider, start):
    stack, release, refusals = make_local_stack(), threading.Event(), queue.Queue()

    def blocks(_):
        release.wait(30)
        try:
            provider.openai().responses.create(model="gpt-4o", input="Hi")
        except DeadlineExceededError as error:
            refusals.put(error)

    steps = {"awaits": lambda _: asyncio.sleep(30), "blocks": blocks, "next": lambda s: s.failed}
    result = start(plan(steps, step_timeout=0.2, stack=stack))
    release.set()

    assert list(result["next"]) == ["awaits", "blocks"]
    assert all(reason.startswith("DeadlineExceededError") for reason in result["next"].values())
    assert refusals.get(timeout=5)
    assert provider.count() == 0


def test_a_failed_assembly_raises_with_what_finished(make_local_stack, start):
    with pytest.raises(ZeroDivisionError) as raised:
        start(plan({"a": lambda _: 1}, assemble=lambda _: 1 / 0, stack=make_local_stack()))
    assert raised.value.result.results == {"a": 1}


def test_bad_plans_are_named_before_money_is_spent(make_local_stack, agent, provider):
    with pytest.raises(InputError, match="plan is empty"):
        plan([])
    flow = plan({"a": agent("A"), "b": agent("B", "text", "c")}, stack=make_local_stack())
    with pytest.raises(InputError, match="B needs the parameter 'c'"):
        flow(text="x")
    assert provider.count() == 0
