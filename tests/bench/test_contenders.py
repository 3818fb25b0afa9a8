"""The benchmark's contenders do the work that it says they do. Nothing here is timed."""

import statistics
from decimal import Decimal

import openai
import pytest

from resilience.testing import Reply
from tests.bench import hand_built, ours, throughput, workload
from tests.bench.__main__ import PAGE, SECTIONS, with_tables
from tests.bench.lineup import HAND_BUILT, OURS, lineup
from tests.bench.network import proxy
from tests.bench.report import Goals
from tests.bench.sdks import SDKS, pair
from tests.bench.settings import ROOMY, Limits
from tests.bench.timing import Pace, call_once, complete, race, warm_up
from tests.bench.workers import WORKERS

COST = 0.001125
both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@both_modes
def test_round_trips(redis_server, is_async):
    def during_a_call(contender):
        if contender.finish:
            contender.finish()
        before = far.round_trips
        call_once(contender, is_async)
        return far.round_trips - before

    function = workload.instant(is_async)
    with proxy(redis_server, 0) as far, lineup(far.url, is_async, function=function) as contenders:
        counts = {
            name: statistics.median(during_a_call(contenders[name]) for _ in range(9))
            for name in (OURS, HAND_BUILT)
        }
    assert counts == {OURS: 1, HAND_BUILT: 6}


@pytest.mark.parametrize("name", WORKERS)
def test_each_counts_spend_and_stops_at_its_budget(name, redis_store, provider):
    provider.always(workload.REPLY)

    async def spend(worker):
        for _ in range(12):
            await worker.succeeds("hello")
            spent = await worker.spent()
        return float(spent)

    with WORKERS[name](redis_store, provider, Limits(daily=0.01, fallbacks=())) as worker:
        spent = complete(spend(worker))
    assert 0 < provider.billed() < 12
    assert spent == pytest.approx(provider.billed() * COST)


def test_each_keeps_its_rate_limit(redis_store):
    counts = throughput.passed(redis_store, Limits(rpm=10, fallbacks=()), offered=20, tasks=5)
    assert counts[OURS] == 10
    assert counts[HAND_BUILT] in (10, 11)  # its counter is not exact across a minute's end


def test_a_warm_up_leaves_no_background_work_to_be_timed(tmp_path):
    with ours.full_stack("memory://", history=f"sqlite:///{tmp_path}/history.db") as stack:
        ask = stack(workload.instant(False))
        warm_up(ours.contender(stack, ask, False, workload.request()), False)
        assert (tmp_path / "history.db").exists()


def test_the_hand_built_stack_retries_falls_back_and_breaks(redis_store, provider, monkeypatch):
    monkeypatch.setattr(hand_built.HandBuilt.attempt.retry, "sleep", lambda _: None)
    provider.always(workload.MODEL, Reply(status=500))
    send = provider.openai(max_retries=0).chat.completions.create
    stack = hand_built.HandBuilt(redis_store, send)

    assert [stack(**workload.request()).model for _ in range(3)] == [workload.SPARE] * 3
    assert provider.count(workload.MODEL) == ROOMY.errors
    provider.always(Reply(status=500))
    with pytest.raises(openai.InternalServerError):
        stack(**workload.request())


@both_modes
def test_ours_has_charged_and_stored_every_call_by_the_end_of_a_turn(redis_store, is_async):
    calls, reply = [], workload.completion()

    def ask(model, messages, max_tokens):
        calls.append(model)
        return reply

    async def ask_async(model, messages, max_tokens):
        return ask(model, messages, max_tokens)

    with ours.full_stack(redis_store) as stack:
        guarded = stack(ask_async if is_async else ask)
        contender = ours.contender(stack, guarded, is_async, workload.request())
        race({OURS: contender}, is_async, Pace(turns=1, seconds=0.01))
        spent = [entry.spent for entry in stack.budgets.status(tenant=workload.TENANT)]
        assert set(spent) == {len(calls) * Decimal(str(COST))}
        assert stack.history.count() == len(calls)


@pytest.mark.parametrize("chunks", [None, 10])
@pytest.mark.parametrize("name", SDKS)
def test_each_client_is_charged_only_through_the_stack(name, chunks, provider):
    provider.always(Reply(chunks=chunks))
    for is_async in SDKS[name].modes:
        with (
            ours.full_stack("memory://", history=False) as stack,
            pair(stack, SDKS[name], is_async, provider, chunks=chunks) as contenders,
        ):
            spent = []
            for contender in contenders.values():
                result = call_once(contender, is_async)
                assert result >= chunks if chunks else result
                spent.append(stack.budgets.status()[0].spent)
        assert spent[0] == 0 < spent[1]


def test_a_goal_is_met_only_at_or_under_its_share():
    goals = Goals()
    for mine, theirs in ((20, 100), (21, 100), (-2, -1), (-2, 100)):
        goals.share("time", mine, theirs, 0.2)
    assert [row[-1] for row in goals.rows] == ["met", "short", "short", "short"]


def test_the_docs_page_has_a_place_for_every_section():
    texts = {name: f"tables of {name}." for name in SECTIONS}
    page = with_tables(PAGE.read_text(encoding="utf-8"), texts)
    assert [page.count(text) for text in texts.values()] == [1] * len(texts)
