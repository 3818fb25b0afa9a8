import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pybreaker
import pytest

from resilience import (
    Breaker,
    CircuitOpenError,
    DeadlineExceededError,
    Fallback,
    RateLimitExceededError,
    Retry,
    Stack,
    Timeout,
    context,
    last_call,
)
from resilience.testing import FakeProvider, Reply
from tests.calls import PATIENT, ask, passes, passing_in_threads
from tests.processes import run_in_processes

ONCE = Retry(attempts=1)


def state(stack, model="a"):
    return {each.state for each in stack.breakers.status(model)} or {"closed"}


def play(provider, client, outcomes):
    """Make a call for each letter: F fails, and S succeeds."""
    for outcome in outcomes:
        provider.script(Reply(status=503 if outcome == "F" else 200))
        with suppress(openai.InternalServerError):
            ask(client)


def test_a_dead_primary_is_survived_and_probed_once_by_the_fleet(store, provider, clock):
    provider.always("a", Reply(status=503))
    layers = Fallback("b"), Retry(attempts=3), Breaker(errors=6, cooldown=30)
    with Stack(*layers, store=store, clock=clock) as stack:
        client = stack.wrap(provider.openai())
        assert (ask(client).model, provider.count("a")) == ("b", 3)
        assert [ask(client).model for _ in range(5)] == ["b"] * 5
        assert (provider.count("a"), state(stack)) == (6, {"open"})
        assert last_call().attempts[0].short_circuited_by == "breaker"
    clock.advance(30)
    provider.always("a", Reply(status=503, delay=0.2))

    def work(_):
        stack = Stack(*layers, store=store, clock=clock, **PATIENT)
        return passing_in_threads(25, ask, stack.wrap(provider.openai()))

    assert run_in_processes(work, 4) == [25] * 4
    assert provider.count("a") == 7


def test_the_cooldown_runs_from_the_opening_whoever_looks(make_stack, provider, clock):
    def worker():
        return make_stack(ONCE, Breaker(errors=1), clock=clock).wrap(provider.openai())

    play(provider, worker(), "F")
    for second in range(1, 30, 4):
        clock.advance(1 if second == 1 else 4)
        with pytest.raises(pybreaker.CircuitBreakerError) as refusal:
            ask(worker())
        assert refusal.value.retry_after == 30 - second
    clock.advance(1)
    assert [passes(ask, worker()), passes(ask, worker())] == [True, True]


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [("FFFFF", "open"), ("FFFFSFFFF", "closed"), ("FS" * 5, "open"), ("SSF" * 8, "closed")],
)
def test_it_opens_on_a_streak_or_a_rate(make_stack, provider, clock, outcomes, expected):
    stack = make_stack(ONCE, Breaker(), clock=clock)
    play(provider, stack.wrap(provider.openai()), outcomes)
    assert state(stack) == {expected}


def test_old_failures_leave_the_window(make_stack, provider, clock):
    stack = make_stack(ONCE, Breaker(errors=3, within=60), clock=clock)
    client = stack.wrap(provider.openai())
    for _ in range(12):
        play(provider, client, "F")
        clock.advance(31)
    assert state(stack) == {"closed"}


async def test_the_callers_own_doing_never_counts(make_stack, provider):
    stack = make_stack(ONCE, Breaker(errors=5))
    client = stack.wrap(provider.async_openai())
    await ask(client)
    hurried = make_stack(Timeout(total=0.1), ONCE, Breaker(errors=5)).wrap(provider.async_openai())
    provider.always(Reply(hang=True))
    late = await asyncio.gather(*(ask(hurried) for _ in range(20)), return_exceptions=True)
    assert all(isinstance(each, DeadlineExceededError) for each in late)
    await asyncio.gather(
        *(asyncio.wait_for(ask(client), 0.1) for _ in range(20)), return_exceptions=True
    )
    provider.always(Reply(status=400))
    await asyncio.gather(*(ask(client) for _ in range(20)), return_exceptions=True)
    assert state(stack) == {"closed"}
    provider.always(Reply(status=503))
    await asyncio.gather(*(ask(client) for _ in range(5)), return_exceptions=True)
    assert state(stack) == {"open"}


def test_a_dead_probers_place_is_free_after_its_lease(store, make_stack, provider, clock):
    layers, options = (ONCE, Breaker(errors=1)), {"clock": clock, "lease": 10}
    client = make_stack(*layers, **options).wrap(provider.openai())
    play(provider, client, "F")
    clock.advance(30)
    provider.script(Reply(hang=True))
    prober = multiprocessing.get_context("fork").Process(
        target=lambda: ask(Stack(*layers, store=store, **options).wrap(provider.openai()))
    )
    prober.start()
    provider.wait_for_requests(2, timeout=30)
    prober.kill()
    prober.join()
    clock.advance(9)
    assert not passes(ask, client)
    clock.advance(1)
    assert passes(ask, client)


def test_a_result_from_before_a_transition_changes_nothing(make_stack, provider, clock):
    stack = make_stack(ONCE, Breaker(errors=1), clock=clock)
    client = stack.wrap(provider.openai())
    early = ask(client, stream=True)
    play(provider, client, "F")
    list(early)
    assert state(stack) == {"open"}


@pytest.mark.parametrize("hints", [(1, 60), (60, 1)])
def test_a_pause_is_never_shortened(make_stack, provider, clock, hints):
    client = make_stack(ONCE, clock=clock).wrap(provider.openai())
    answers = [threading.Event(), threading.Event()]
    with ThreadPoolExecutor() as pool:
        calls = []
        for count, (hint, answer) in enumerate(zip(hints, answers, strict=True), 1):
            provider.script(Reply(status=429, retry_after=hint, wait_for=answer))
            calls.append(pool.submit(ask, client))
            provider.wait_for_requests(count)
        for answer, call in zip(answers, calls, strict=True):
            answer.set()
            assert isinstance(call.exception(), openai.RateLimitError)
            clock.advance(0.25)
    clock.advance(1.5)
    with pytest.raises(RateLimitExceededError) as refusal:
        ask(client)
    assert (refusal.value.retry_after > 57, provider.count()) == (True, 2)


def test_a_short_pause_is_waited_out(make_stack, provider, clock):
    client = make_stack(ONCE, clock=clock).wrap(provider.openai())
    provider.script(Reply(status=429, retry_after=3))
    with pytest.raises(openai.RateLimitError):
        ask(client)
    ask(client)
    assert clock.sleeps == [3]


def test_a_bad_key_pauses_only_those_who_use_it(make_stack, provider, clock):
    stack = make_stack(Retry(), clock=clock)
    bad, good = (stack.wrap(provider.openai(api_key=key)) for key in ("bad", "good"))
    provider.script(Reply(status=401))
    with pytest.raises(openai.AuthenticationError):
        ask(bad)
    assert [passes(ask, bad), passes(ask, good), passes(ask, bad, "b")] == [False, True, True]
    assert [each.cause for each in stack.breakers.status("a")] == ["auth"]
    stack.breakers.close("a")
    assert passes(ask, bad)


def test_failures_keep_to_an_endpoint_but_opening_by_hand_covers_all(make_stack, provider, clock):
    stack, operator = make_stack(ONCE, Breaker(errors=1), clock=clock), make_stack(clock=clock)
    with FakeProvider() as second:
        here, there = stack.wrap(provider.openai()), stack.wrap(second.openai())
        play(provider, here, "F")
        assert [passes(ask, here), passes(ask, there)] == [False, True]
        operator.breakers.reset_all()
        operator.breakers.open("openai/a", reason="bad answers")
        clock.advance(9999)
        with pytest.raises(CircuitOpenError, match="by hand"):
            ask(there)
        assert {each.reason for each in stack.breakers.status("a")} == {"bad answers"}
        operator.breakers.close("a")
        assert [passes(ask, here), passes(ask, there)] == [True, True]
        operator.breakers.open("a", 600)
        assert not passes(ask, here)
        clock.advance(600)
        assert (passes(ask, here), state(stack)) == (True, {"closed"})


def test_per_gives_each_tenant_a_breaker(make_local_stack, provider):
    client = make_local_stack(ONCE, Breaker(errors=1, per="tenant")).wrap(provider.openai())
    with context(tenant="x"):
        play(provider, client, "F")
        assert [passes(ask, client), passes(ask, client, "b")] == [False, True]
    with context(tenant="y"):
        assert passes(ask, client)


def test_pybreakers_listeners_carry_over(make_stack, provider, clock):
    heard = []

    class Listener(pybreaker.CircuitBreakerListener):
        def state_change(self, breaker, old, new):
            assert breaker.current_state == breaker.state.name == new.name
            heard.append((breaker.name, old.name, new.name))

        def success(self, breaker):
            heard.append((breaker.fail_max, breaker.reset_timeout, breaker.current_state))

        def failure(self, breaker, error):
            heard.append(type(error))
            raise RuntimeError("a listener's bug fails no call")

    stack = make_stack(ONCE, Breaker(errors=1, listeners=[Listener()]), clock=clock)
    client = stack.wrap(provider.openai())
    play(provider, client, "F")
    clock.advance(30)
    ask(client)
    assert heard == [
        openai.InternalServerError,
        ("a", "closed", "open"),
        ("a", "open", "half-open"),
        (1, 30, "half-open"),
        ("a", "half-open", "closed"),
    ]


def test_breakers_for_different_calls_are_apart(make_local_stack, provider):
    breakers = Breaker(errors=50), Breaker(errors=2, only={"lane": "batch"})
    client = make_local_stack(ONCE, *breakers).wrap(provider.openai())
    with context(lane="batch"):
        play(provider, client, "FF")
        assert not passes(ask, client)
    assert passes(ask, client)
