"""Scopes, units, periods, and seeing and steering budgets."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilience import (
    Budget,
    DeadlineExceededError,
    Fallback,
    MissingLabelError,
    Retry,
    Stack,
    Timeout,
    context,
)
from resilience.testing import Reply, TestClock
from tests.calls import DIME, DIMES, ask, dime, figures, passes


@pytest.fixture
def spend(provider):
    """Makes `count` calls of ten cents with some labels, and says how many passed."""
    provider.always(dime())

    def call(stack, count=1, **labels):
        client = stack.wrap(provider.openai())
        with context(**labels):
            return sum(passes(ask, client) for _ in range(count))

    return call


def test_each_scope_has_its_own_ledger_and_all_gates_decide_together(make_stack, spend):
    stack = make_stack(Budget(daily=0.5), Budget(daily=0.2, per=("tenant", "agent")), **DIMES)
    assert spend(stack, 3, tenant="x", agent="a") == 2
    assert spend(stack, 3, tenant="x", agent="b") == 2
    assert spend(stack, 3, tenant="y", agent="a") == 1
    assert {each.scope["agent"] for each in stack.budgets.status(tenant="x")} == {"a", "b"}
    assert stack.budgets.remaining("daily", tenant="y", agent="a") == DIME
    assert stack.budgets.remaining("daily") == 0
    assert stack.budgets.exceeded("daily", tenant="x", agent="a")
    assert not stack.budgets.exceeded("daily", tenant="new", agent="a")


def test_any_text_is_a_tenant_of_its_own(make_stack, spend):
    names = ["a", "a,b=c", "a b", "{x}", "{0}", "*", "%2A", "-", "", "é\n\0:", "\udc80", "A"]
    stack = make_stack(Budget(daily=0.1, per="tenant"), **DIMES)
    assert [spend(stack, 2, tenant=name) for name in names] == [1] * len(names)
    assert {each.scope["tenant"] for each in stack.budgets.status()} == set(names)


def test_a_missing_label_is_an_error_before_sending(make_local_stack, provider):
    stack = make_local_stack(Retry(), Budget(daily=1, per="tenant"), **DIMES)
    with pytest.raises(MissingLabelError, match=r"context\(tenant="), context(tenant=None):
        ask(stack.wrap(provider.openai()))
    assert provider.count() == 0


def test_a_ledger_is_known_by_what_it_counts(make_stack, spend):
    spend(make_stack(Budget(daily=0.1, enforcement="soft"), **DIMES), 3)
    both = make_stack(Budget(daily=0.2, enforcement="soft"), Budget(daily=0.5), **DIMES)
    assert spend(both, 5) == 2
    assert [each.spent for each in both.budgets.status()] == [5 * DIME] * 2
    assert figures(make_stack(Budget(daily=1), namespace="other")) == (0, 0, 0)


def test_tokens_are_a_unit(make_stack, spend):
    stack = make_stack(Budget(daily=2500, unit="tokens"), **DIMES)
    assert (spend(stack, 4), figures(stack)) == (2, (2000, 0, 0))


def test_a_call_counts_once_however_many_attempts(make_stack, provider, clock):
    provider.always("a", Reply(status=500))
    budgets = Budget(daily=2, unit="calls"), Budget(daily=9, unit="calls", per="model")
    stack = make_stack(Fallback("b"), Retry(), *budgets, clock=clock)
    client = stack.wrap(provider.openai())
    assert [passes(ask, client) for _ in range(3)] == [True, True, False]
    assert [each.spent for each in stack.budgets.status()] == [2, 2, 2]


def test_only_overrides_and_functions_choose_the_limit(make_stack, spend):
    plans = {"x": 0.1, "y": None}
    stack = make_stack(
        Budget(daily=0.1, only={"plan": "free"}),
        Budget(monthly=0.2, per="tenant", overrides={"plan": {"pro": {"monthly": 0.4}}}),
        Budget(weekly=lambda labels: plans.get(labels["tenant"], 9), per="tenant"),
        **DIMES,
    )
    assert spend(stack, 5, tenant="f", plan="free") == 1
    assert spend(stack, 5, tenant="t", plan="team") == 2
    assert spend(stack, 5, tenant="y", plan="pro") == 4
    assert spend(stack, 5, tenant="x", plan="pro") == 1
    plans["x"] = 0.3
    assert stack.budgets.remaining("weekly", tenant="x") == 2 * DIME
    assert spend(stack, 5, tenant="x", plan="pro") == 2
    without_the_code = make_stack().budgets
    assert {e.period: e.limit for e in without_the_code.status(tenant="y")} == {
        "monthly": 4 * DIME,
        "weekly": None,
    }


async def test_a_limit_function_may_be_async(make_local_stack, provider):
    async def limit(labels):
        return 0

    stack = make_local_stack(Budget(daily=limit), **DIMES)
    with pytest.raises(Exception, match=r"budget of \$0.00"):
        await ask(stack.wrap(provider.async_openai()))
    assert (await stack.budgets.astatus())[0].spent == 0


async def test_a_limit_function_that_hangs_does_not_outlast_the_deadline(
    make_local_stack, provider
):
    async def limit(labels):
        await asyncio.Event().wait()

    stack = make_local_stack(Timeout(total=0.05), Budget(daily=limit), **DIMES)
    with pytest.raises(DeadlineExceededError, match="a limit") as raised:
        await ask(stack.wrap(provider.async_openai()))
    assert (raised.value.record.status, provider.count()) == ("timeout", 0)


def test_what_is_set_by_hand_wins_from_the_next_call(make_stack, spend):
    worker = make_stack(Budget(daily=0.1, per="tenant"), **DIMES)
    assert spend(worker, 2, tenant="x") == 1
    worker.flush()
    budgets = make_stack().budgets
    budgets.set("daily", 0.2, per="tenant")
    budgets.set("daily", 0.4, tenant="x")
    assert (spend(worker, 5, tenant="x"), spend(worker, 5, tenant="y")) == (3, 2)
    assert [(e.limit, e.set_by_hand) for e in budgets.status(tenant="x")] == [(4 * DIME, True)]
    assert budgets.unset("daily", per="tenant")
    assert spend(worker, 5, tenant="z") == 1
    with pytest.raises(ValueError, match="daily usd per tenant"):
        budgets.set("monthly", 5, tenant="x")


def test_a_reset_touches_only_its_scope(make_stack, spend):
    stack = make_stack(Budget(daily=1), Budget(daily=1, per="tenant"), **DIMES)
    spend(stack, 2, tenant="x")
    spend(stack, 1, tenant="y")
    stack.budgets.reset(tenant="x")
    assert [(e.scope, e.spent) for e in stack.budgets.status()] == [
        ({}, 3 * DIME),
        ({"tenant": "y"}, DIME),
        ({"tenant": "x"}, 0),
    ]


def test_top_lists_the_biggest_spenders(make_stack, spend):
    stack = make_stack(Budget(daily=9, per="tenant"), **DIMES)
    for count in range(1, 6):
        spend(stack, count, tenant=count)
    assert [each.scope["tenant"] for each in stack.budgets.top(3)] == ["5", "4", "3"]


def test_forecast(make_stack, spend, clock):
    clock.set(datetime(2027, 1, 2, 6, tzinfo=UTC))
    stack = make_stack(Budget(daily=0.6), clock=clock, **DIMES)
    spend(stack, 3)
    (forecast,) = stack.budgets.forecast()
    assert forecast.projected == Decimal("1.2")
    assert forecast.limit_reached_at == datetime(2027, 1, 2, 12, tzinfo=UTC)


@pytest.mark.parametrize(("day", "hours"), [((2027, 3, 14), 23), ((2027, 11, 7), 25)])
def test_a_day_follows_daylight_saving(make_stack, spend, clock, day, hours):
    clock.set(datetime(*day, tzinfo=ZoneInfo("America/New_York")))
    stack = make_stack(Budget(daily=0.1, timezone="America/New_York"), clock=clock, **DIMES)
    assert spend(stack) == 1
    clock.advance(timedelta(hours=hours, seconds=-1))
    assert spend(stack) == 0
    clock.advance(1)
    assert spend(stack) == 1


ZONES = ["UTC", "Asia/Kathmandu", "America/Havana", "Australia/Lord_Howe", "America/Santiago"]
CHANGES = [1805000400, 1825563600, 1806764400, 1822491000, 1806807600, 1820116800]


@given(st.sampled_from(ZONES), st.sampled_from(CHANGES), st.integers(-100, 100))
def test_periods_tile_time_around_clock_changes(timezone, change, quarters):
    now = datetime.fromtimestamp(change + quarters * 900, UTC)
    clock = TestClock(now)
    budget = Budget(hourly=1, daily=1, weekly=1, monthly=1, timezone=timezone)
    with Stack(budget, store="memory://", history=False, clock=clock) as stack:
        for index, entry in enumerate(stack.budgets.status()):
            assert entry.started_at <= now < entry.resets_at
            for moment, start in [
                (entry.resets_at - timedelta(seconds=1), entry.started_at),
                (entry.resets_at, entry.resets_at),
            ]:
                clock.set(moment)
                assert stack.budgets.status()[index].started_at == start
