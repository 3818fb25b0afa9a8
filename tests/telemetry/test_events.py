import asyncio
import json

import pytest

from resilience import Recorder, Retry, Usage, context
from resilience.testing import Reply
from tests.telemetry.scrapes import caller, chat


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def stack(make_local_stack, recorder, clock):
    return make_local_stack(Retry(), sinks=[recorder], clock=clock)


def test_events_are_stamped_with_step_task_and_depth(stack, recorder, provider, clock):
    with stack.run("job") as run, context(step=1, task="plan"):
        stack.emit("state", "thinking")
        with stack.span("delegation", "researcher") as delegation, context(step=2, task="find"):
            with stack.span("tool", "search", query="cats") as tool:
                clock.advance(1.5)
                tool.data["hits"] = 3
            chat(stack.wrap(provider.openai()))
    stack.flush()

    events = recorder.events()
    assert [(e.kind, e.name, e.step, e.task, e.depth, e.parent_id) for e in events] == [
        ("state", "thinking", "1", "plan", 1, run.id),
        ("tool", "search", "2", "find", 2, delegation.id),
        ("model", "gpt-4o", "2", "find", 2, delegation.id),
        ("delegation", "researcher", "1", "plan", 1, run.id),
        ("run", "job", None, None, 0, None),
    ]
    assert {event.root_id for event in events} == {run.id}
    assert (tool.duration_ms, tool.data) == (1500, {"query": "cats", "hits": 3})
    assert json.dumps([event.to_dict() for event in events])


async def test_tasks_keep_their_own_parents(stack, recorder):
    async def tool(name):
        async with stack.span("tool", name):
            await asyncio.sleep(0)
            stack.emit("note", name)

    await asyncio.gather(tool("a"), tool("b"))
    stack.flush()
    parents = {event.name: event.parent_id for event in recorder.events(kind="note")}
    assert parents == {event.name: event.id for event in recorder.events(kind="tool")}
    assert len(parents) == 2


@pytest.mark.parametrize(("error", "status"), [(KeyError, "error"), (TimeoutError, "timeout")])
def test_a_span_notes_an_errors_class_but_not_its_text(stack, error, status):
    with pytest.raises(error), stack.span("tool", "search") as event:
        raise error("private")
    assert (event.status, event.error_class) == (status, error.__name__)
    assert "private" not in str(event.to_dict())
    assert stack.emit("after").parent_id is None


def test_data_is_copied_and_bounded(stack):
    plan, loop, unread = ["a"], [], iter([1])
    loop.append(loop)
    event = stack.emit("state", plan=plan, loop=loop, big="x" * 100_000, unread=unread, name=1)
    plan.append("b")

    assert (event.data["plan"], event.data["name"]) == (["a"], 1)
    assert "not_stored" in event.data["loop"].keys() & event.data["big"].keys()
    assert list(unread) == [1]


@pytest.mark.parametrize("kind", ["model", "run", "notice", "", "two words", None])
def test_a_bad_kind_is_refused(stack, kind):
    with pytest.raises(ValueError, match="kind"):
        stack.emit(kind)


def test_a_recorder_filters_and_sums(make_local_stack, provider):
    everything, some = Recorder(), Recorder(kind="tool", step=[1, 2])
    stack = make_local_stack(sinks=[everything, some])
    client = stack.wrap(provider.openai())
    for step, task in enumerate("aab", 1):
        provider.script(Reply(input_tokens=100 * step, output_tokens=step))
        with context(step=step, task=task), stack.span("tool", f"tool-{step}"):
            chat(client)
    chat(client)
    stack.flush()

    assert [event.name for event in some.events()] == ["tool-1", "tool-2"]
    assert [event.kind for event in everything.events(step=2)] == ["model", "tool"]
    assert len(everything.events(kind=("model", "tool"), task="a")) == 4
    for recorder in (everything, some):
        assert (recorder.usage.input_tokens, recorder.usage.output_tokens) == (610, 11)
        by_step, by_task = recorder.usage_by_step, recorder.usage_by_task
        assert {k: v.total_tokens for k, v in by_step.items()} == {"1": 101, "2": 202, "3": 303}
        assert {k: v.total_tokens for k, v in by_task.items()} == {"a": 303, "b": 303}
    everything.clear()
    assert (everything.events(), everything.usage) == ([], Usage())


def test_a_full_recorder_keeps_the_latest_and_the_whole_sum(make_local_stack):
    recorder = Recorder(limit=2)
    stack = make_local_stack(sinks=[recorder])
    for step in range(5):
        with context(step=step):
            caller(stack)()
    stack.flush()
    assert [event.step for event in recorder.events()] == ["3", "4"]
    assert recorder.usage.total_tokens == 75


def test_nested_stacks_that_share_a_recorder_count_once(
    stack, make_local_stack, recorder, provider
):
    inner = make_local_stack(sinks=[recorder])
    with stack.run("job"):
        chat(inner.wrap(provider.openai()))
    stack.flush()
    inner.flush()
    assert (len(recorder.events(kind="model")), recorder.usage.total_tokens) == (1, 15)
