"""The tree of a run."""

import pytest

from resilience import NotInHistoryError, Retry
from resilience.history import trace
from resilience.testing import Reply
from tests.calls import DIME, dime


def outline(top):
    return [(depth, node.kind, node.name, node.cost) for depth, node in top.walk()]


def test_any_id_gives_the_whole_tree(keeping, call, provider, clock):
    stack = keeping(Retry(), clock=clock)
    provider.always(dime())
    provider.script(Reply(status=503))
    with stack.run("report") as run:
        call(stack)
        clock.advance(1)
        with stack.span("tool", "search", query="x") as tool, stack.run("inner"):
            clock.advance(2)
            deepest = call(stack, "b")
    call(stack)

    for id in (run.id, tool.id, deepest.id):
        top = stack.history.trace(id)
        assert outline(top) == [
            (0, "run", "report", 2 * DIME),
            (1, "call", "a", DIME),
            (2, "attempt", "a", 0),
            (2, "attempt", "a", DIME),
            (1, "tool", "search", DIME),
            (2, "run", "inner", DIME),
            (3, "call", "b", DIME),
            (4, "attempt", "b", DIME),
        ]
    assert (top.calls, top.tokens, top.certainty) == (2, 2000, "exact")
    assert [each.details for each in top.children] == ["never stored", "stored"]
    assert top.children[1].duration_ms == pytest.approx(2000)
    assert top.to_dict()["children"][1]["cost"] == "0.1"
    assert stack.history.event(tool.id).data == {"query": "x"}


def test_estimates_and_unknown_costs_show_at_the_top(keeping, call, provider):
    stack = keeping()
    provider.script(Reply(usage=None))
    with stack.run("outer") as run:
        with stack.run("estimated"):
            call(stack)
        with stack.run("unpriced"):
            call(stack, "no-price")

    top = stack.history.trace(run.id)

    assert [each.certainty for each in top.children] == ["estimated", "incomplete"]
    assert top.certainty == "incomplete"


def test_workers_that_share_a_run_share_a_trace(keeping, call, provider):
    provider.always(dime())
    for _ in range(2):
        with keeping() as stack, stack.run("nightly", id="batch/7"):
            record = call(stack)

    for id in ("batch/7", record.id):
        top = stack.history.trace(id)
        assert (top.name, top.calls, top.cost) == ("nightly, by 2 workers", 2, 2 * DIME)


def test_a_part_that_is_gone_is_named_as_missing(keeping, call, clock):
    stack = keeping(clock=clock)
    with stack.run("outer"), stack.run("inner"):
        clock.advance(10)
        record = call(stack)
    stack.history.between(None, record.started_at).purge()

    top = stack.history.trace(record.id)

    assert [node.kind for _, node in top.walk()] == ["missing", "missing", "call", "attempt"]
    assert (top.certainty, top.cost) == ("incomplete", record.total_cost)


def test_a_trace_that_is_cut_short_says_so(keeping, call, monkeypatch):
    monkeypatch.setattr(trace, "MAX_SPANS", 2)
    stack = keeping()
    with stack.run("long") as run:
        for _ in range(3):
            call(stack)

    top = stack.history.trace(run.id)

    assert (top.calls, top.certainty) == (2, "incomplete")
    assert top.children[-1].name == "all after the first 2"


def test_an_unknown_id(keeping):
    with pytest.raises(NotInHistoryError, match="no call or run"):
        keeping().history.trace("\0nothing")
