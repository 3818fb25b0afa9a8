"""A hard budget is never passed, and no cost is lost."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import openai
import pytest

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Fallback,
    Price,
    RateLimitExceededError,
    Retry,
    Stack,
    UnknownPriceError,
    Usage,
    last_call,
)
from resilience.testing import Reply
from tests.calls import (
    DIME,
    DIMES,
    MESSAGES,
    PATIENT,
    PRICES,
    ask,
    dime,
    figures,
    passes,
    passing_in_tasks,
    passing_in_threads,
)
from tests.processes import run_in_processes


@pytest.mark.parametrize("way", ["threads", "tasks", "decorator"])
def test_a_cap_worth_twenty_calls_lets_exactly_twenty_through(store, make_stack, provider, way):
    provider.always(dime(delay=0.02))

    def work(_):
        stack = Stack(Retry(), Budget(daily=2), store=store, **DIMES, **PATIENT)
        if way == "tasks":
            return passing_in_tasks(25, ask, stack.wrap(provider.async_openai()))
        client = provider.openai()
        if way == "threads":
            return passing_in_threads(25, ask, stack.wrap(client))
        return passing_in_threads(25, stack(lambda: ask(client).choices[0].message.content))

    assert sum(run_in_processes(work, 4)) == provider.count() == 20
    assert figures(make_stack(Budget(daily=2))) == (2, 0, 0)


def test_processes_that_call_one_by_one_share_the_cap(store, provider):
    provider.always(dime())

    def work(_):
        client = Stack(Budget(daily=3), store=store, **DIMES).wrap(provider.openai())
        return sum(passes(ask, client) for _ in range(30))

    assert sum(run_in_processes(work, 3)) == provider.count() == 30


def test_our_own_bound_keeps_the_bill_under_the_cap(make_stack, provider):
    provider.always(Reply(input_tokens=12, output_tokens=100, delay=0.01))
    stack = make_stack(Budget(daily=0.02), **PATIENT)
    client = stack.wrap(provider.openai())
    passed = passing_in_threads(40, lambda: ask(client, "gpt-4o", max_tokens=100))
    each = Decimal("0.00103")
    assert figures(stack) == (passed * each, 0, 0)
    assert passed in (18, 19)


def _hold_and_hang(store, clock, provider):
    options = {"prices": PRICES, "estimate": Usage(1000, 8000), "lease": 5, "clock": clock}
    options["prices"] = {"a": Price(input=100, output=100)}
    ask(Stack(Budget(daily=1), store=store, **options).wrap(provider.openai()))


def test_a_dead_workers_hold_becomes_an_estimate_and_the_rest_unconfirmed(
    store, make_stack, provider, clock
):
    provider.always(Reply(hang=True))
    worker = multiprocessing.get_context("fork").Process(
        target=_hold_and_hang, args=(store, clock, provider)
    )
    worker.start()
    provider.wait_for_requests(1, timeout=30)
    worker.kill()
    worker.join()
    stack = make_stack(Budget(daily=1), clock=clock, prices=PRICES, estimate=Usage(2000))
    assert figures(stack) == (0, Decimal("0.9"), 0)

    clock.advance(6)
    spent, held, unconfirmed = figures(stack)
    assert (round(spent, 6), held, spent + unconfirmed) == (DIME, 0, Decimal("0.9"))
    client = stack.wrap(provider.openai())
    assert not any(passes(ask, client) for _ in range(100))
    assert figures(stack) == (spent, 0, unconfirmed)

    stack.budgets.reset(unconfirmed_only=True)
    assert figures(stack) == (spent, 0, 0)


def test_a_late_settlement_corrects_an_ended_lease(make_stack, provider, clock):
    answer = threading.Event()
    provider.always(Reply(input_tokens=300, wait_for=answer))
    slow = make_stack(Budget(daily=1), clock=clock, prices=PRICES, estimate=Usage(1000))
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(ask, slow.wrap(provider.openai()))
        provider.wait_for_requests(1)
        clock.advance(60)
        other = make_stack(Budget(daily=1), clock=clock)
        ended = figures(other)
        answer.set()
        pending.result()
    assert ended == (DIME, 0, 0)
    assert figures(other) == (Decimal("0.03"), 0, 0)


def test_a_live_call_keeps_its_lease(make_stack, provider):
    provider.always(dime(delay=1.6))
    slow, other = (make_stack(Budget(daily=1), lease=0.6, **DIMES) for _ in range(2))
    seen = set()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(ask, slow.wrap(provider.openai()))
        provider.wait_for_requests(1)
        while provider.open_responses:
            seen.add(figures(other))
            threading.Event().wait(0.1)
        pending.result()
    assert seen - {(DIME, 0, 0)} == {(0, DIME, 0)}
    assert len(seen) == 1 or figures(other) == (DIME, 0, 0)


def test_a_new_period_starts_from_zero_and_a_reset_reaches_all(make_stack, provider, clock):
    provider.always(dime())
    clock.set(datetime(2027, 1, 2, 23, 59, 50, tzinfo=UTC))
    stack = make_stack(Budget(daily=0.1), clock=clock, **DIMES)
    client = stack.wrap(provider.openai())
    ask(client)
    for left in range(10, 0, -1):
        with pytest.raises(BudgetExceededError) as refusal:
            ask(client)
        assert refusal.value.retry_after == pytest.approx(left)
        clock.advance(1)
    assert figures(stack) == (0, 0, 0)
    assert [passes(ask, client), passes(ask, client)] == [True, False]
    make_stack(clock=clock).budgets.reset()
    assert passes(ask, client)


def test_an_attempt_is_charged_to_the_period_that_admitted_it(make_stack, provider, clock):
    clock.set(datetime(2027, 1, 2, 23, 59, 59, tzinfo=UTC))
    provider.always(dime())
    stack = make_stack(Budget(daily=1, monthly=5), clock=clock, **DIMES)
    stream = ask(stack.wrap(provider.openai()), stream=True)
    clock.advance(2)
    list(stream)
    assert [(each.spent, each.held) for each in stack.budgets.status()] == [(0, 0), (DIME, 0)]


def test_a_fallback_cannot_get_round_the_cap(make_stack, provider):
    provider.always("free", Reply(status=503))
    stack = make_stack(Fallback("a"), Retry(attempts=1), Budget(daily=0), **DIMES)
    with pytest.raises(openai.InternalServerError):
        ask(stack.wrap(provider.openai()), "free")
    assert (provider.count("free"), provider.count("a")) == (1, 0)
    assert last_call().attempts[-1].short_circuited_by == "budget"


def test_the_next_fallback_that_fits_answers(make_stack, provider):
    stack = make_stack(Fallback("b", "free"), Budget(daily=0.05), **DIMES)
    assert ask(stack.wrap(provider.openai())).model == "free"
    assert (last_call().fallback_reason, last_call().used_fallback) == ("price_limit", True)


def test_only_none_is_unlimited(make_stack, provider):
    assert passes(ask, make_stack(Budget(daily=None), **DIMES).wrap(provider.openai()))
    assert not passes(ask, make_stack(Budget(hourly=0), **DIMES).wrap(provider.openai()))


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_cache_writes_are_counted_once_in_either_shape(make_stack, provider, sdk):
    provider.always(Reply(input_tokens=12_307, cache_write_tokens=12_304, output_tokens=550))
    prices = {"a": Price(input=3, cache_write=3.75, output=15)}
    stack = make_stack(Budget(daily=100), prices=prices)
    client = stack.wrap(getattr(provider, sdk)())
    api = client.chat.completions if sdk == "openai" else client.messages
    api.create(model="a", messages=MESSAGES, max_tokens=1000)
    assert figures(stack)[0] == last_call().total_cost == Decimal("0.054399")


def test_an_unpriced_model_is_refused_or_unknown_but_never_free(make_stack, provider):
    with pytest.raises(UnknownPriceError, match=r"prices=\{'mystery': Price\("):
        ask(make_stack(Fallback("gpt-4o"), Budget(daily=1)).wrap(provider.openai()), "mystery")
    assert provider.count() == 0
    ask(make_stack(Budget(daily=1, enforcement="soft")).wrap(provider.openai()), "mystery")
    assert (last_call().total_cost, last_call().input_tokens) == (None, 10)
    with pytest.raises(UnknownPriceError, match="mystery"):
        make_stack(Fallback("mystery"), Budget(daily=1))


def test_a_long_prompt_holds_at_its_tier(make_stack, provider):
    provider.always(Reply(input_tokens=300_000, output_tokens=0, delay=0.05))
    prices = {"a": Price(input=1, output=1, above={200_000: Price(input=2, output=2)})}
    stack = make_stack(Budget(daily=1), prices=prices, estimate=Usage(300_000))
    assert passing_in_threads(5, ask, stack.wrap(provider.openai())) == 1
    assert figures(stack) == (Decimal("0.6"), 0, 0)


def test_cost_goes_to_the_model_that_answered(make_stack, provider):
    provider.always("a", Reply(status=503))
    provider.always("b", Reply(input_tokens=1000, output_tokens=500))
    prices = {**PRICES, "b": Price(input=2, output=8)}
    layers = Fallback("b"), Retry(attempts=1), Budget(daily=5, per="model")
    stack = make_stack(*layers, prices=prices)
    ask(stack.wrap(provider.openai()), max_tokens=500)
    assert figures(stack, model="a") == (0, 0, 0)
    assert figures(stack, model="b") == (Decimal("0.006"), 0, 0)


async def test_a_cancelled_call_costs_an_estimate_only_if_it_left(make_stack, provider):
    provider.always(Reply(hang=True))
    prices = {"a": Price(input=10, output=10)}
    stack = make_stack(Budget(daily=0.08), prices=prices, estimate=Usage(1000, 4000))
    client = stack.wrap(provider.async_openai())
    sent = asyncio.ensure_future(ask(client))
    await asyncio.to_thread(provider.wait_for_requests, 1)
    waiting = asyncio.ensure_future(ask(client))
    await asyncio.sleep(0.05)
    for task in (waiting, sent):
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    spent, held, unconfirmed = figures(stack)
    assert 0 < spent < Decimal("0.05")
    assert (held, spent + unconfirmed, provider.count()) == (0, Decimal("0.05"), 1)


def test_a_refusal_is_not_retried_and_explains_itself(make_stack, provider, clock):
    layers = Retry(attempts=5), Breaker(errors=1), Budget(daily=0)
    stack = make_stack(*layers, clock=clock, namespace="shop", **DIMES)
    with pytest.raises(BudgetExceededError, match=r"'shop'.*daily budget.*2027-01-03 00:00") as no:
        ask(stack.wrap(provider.openai()))
    assert not isinstance(no.value, RateLimitExceededError)
    assert (len(no.value.record.attempts), clock.sleeps, no.value.limit) == (1, [], 0)
    assert all(each.state == "closed" for each in stack.breakers.status())


def test_a_call_waits_for_holds_so_that_a_budget_is_used_to_its_end(make_stack, provider):
    provider.always(Reply(input_tokens=100, output_tokens=0, delay=0.02))
    stack = make_stack(Budget(daily=0.2), **DIMES)
    assert passing_in_threads(15, ask, stack.wrap(provider.openai())) == 11


class TestRequestsWithNoCap:
    PRICES = {"gpt-4o": Price(input=0, output=100)}

    def sent_cap(self, provider):
        body = provider.requests[-1].body
        return body.get("max_completion_tokens") or body.get("max_tokens")

    @pytest.mark.parametrize(("limit", "cap"), [(100, None), (2, 5000), (0.2, 1024)])
    def test_get_what_a_quarter_of_the_remainder_buys(self, make_stack, provider, limit, cap):
        stack = make_stack(Budget(daily=limit), prices=self.PRICES)
        ask(stack.wrap(provider.openai()), "gpt-4o")
        assert self.sent_cap(provider) == cap
        assert last_call().attempts[0].held == Decimal(cap or 16_384) / 10_000

    @pytest.mark.parametrize("stream", [False, True])
    def test_are_never_passed_off_as_whole_when_cut(self, make_local_stack, provider, stream):
        provider.always(Reply(output_tokens=9000))
        stack = make_local_stack(Fallback("gpt-4o-mini"), Budget(daily=2), prices=self.PRICES)
        with pytest.raises(BudgetExceededError, match="cut at 5,000") as cut:
            list(ask(stack.wrap(provider.openai()), "gpt-4o", stream=stream))
        assert stream or cut.value.response.usage.completion_tokens == 5000
        assert (figures(stack), provider.count()) == ((Decimal("0.5"), 0, 0), 1)


def test_a_pool_that_kills_its_workers_loses_no_spend(store, make_stack, provider):
    provider.always(dime())
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(_one_call, [(store, provider)] * 4)
    assert figures(make_stack(Budget(daily=1))) == (4 * DIME, 0, 0)


def _one_call(store, provider):
    ask(Stack(Budget(daily=1), store=store, **DIMES).wrap(provider.openai()))
