import asyncio
import multiprocessing
from contextlib import suppress

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from resilience import (
    DeadlineExceededError,
    Fallback,
    RateLimit,
    RateLimitExceededError,
    Retry,
    Stack,
    Timeout,
    Usage,
    context,
    last_call,
    report_usage,
)
from resilience.testing import Reply, TestClock
from tests.calls import PATIENT, ask, dime, passes, passing_in_threads
from tests.processes import run_in_processes


def using(stack):
    """A function that reserves and uses some tokens."""

    @stack(model="a", estimate=lambda call: Usage(call.request["reserved"]))
    def use(reserved, used=None):
        report_usage(Usage(reserved if used is None else used))

    return use


def test_processes_share_a_token_limit(store, provider, clock):
    provider.always(dime())

    def work(_):
        limit = RateLimit(tpm=10_000, max_wait=0)
        stack = Stack(limit, store=store, clock=clock, estimate=Usage(1000), **PATIENT)
        return passing_in_threads(10, ask, stack.wrap(provider.openai()))

    assert sum(run_in_processes(work, 4)) == provider.count() == 10


def test_steady_traffic_under_the_limit_is_never_refused(store, make_stack, clock):
    use = using(make_stack(RateLimit(tpm=1000, max_wait=0), clock=clock))
    for _ in range(600):
        use(10)
        clock.advance(1)
    if store.startswith("redis"):
        with redis.from_url(store) as server:
            lives = [server.ttl(key) for key in server.scan_iter("*}:r*")]
        assert len(lives) >= 2
        assert min(lives) > 0


@given(st.lists(st.tuples(st.sampled_from([0, 0.05, 0.1, 7, 29.95, 60]), st.integers(1, 60))))
def test_no_rolling_minute_exceeds_the_limit_and_no_room_is_wasted(steps):
    clock, passed = TestClock(), []
    limit = RateLimit(rpm=5, tpm=100, max_wait=0)
    with Stack(limit, store="memory://", history=False, clock=clock) as stack:
        use = using(stack)
        for pause, tokens in steps:
            clock.advance(pause)
            now = round(clock.time() * 1000)
            admitted = passes(use, tokens)
            # A slot leaves a minute after its last admission, so up to 100 ms late.
            window = 60_000 if admitted else 60_100
            recent = [amount for then, amount in passed if now - then < window]
            assert admitted == (len(recent) < 5 and sum(recent) + tokens <= 100)
            passed += [(now, tokens)] * admitted


def test_a_reservation_settles_at_the_real_usage(make_stack, clock):
    use = using(make_stack(RateLimit(tpm=1000, max_wait=0), clock=clock))
    assert [passes(use, 900, used=100) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(("count_cached", "room"), [(False, 8000), (True, 0)])
def test_cached_tokens_count_by_choice(make_stack, clock, count_cached, room):
    stack = make_stack(RateLimit(tpm=10_000, count_cached=count_cached, max_wait=0), clock=clock)

    @stack(model="a", estimate=Usage(10_000))
    def cached():
        report_usage(Usage(10_000, cached_tokens=8000))

    cached()
    assert [passes(using(stack), room + 1), passes(using(stack), room)] == [False, True]


def test_a_call_reserves_its_likely_input_plus_its_cap(make_local_stack, provider):
    limit = RateLimit(input_tpm=1500, output_tpm=500, max_wait=0)
    create = make_local_stack(limit).wrap(provider.openai()).chat.completions.create
    request = {"model": "a", "messages": [{"role": "user", "content": "word " * 800}]}
    assert passes(create, **request, max_tokens=500)
    with pytest.raises(RateLimitExceededError, match=r"output_tpm=500.*will not help") as refusal:
        create(**request, max_tokens=501)
    assert refusal.value.retry_after is None


async def test_slots_come_back_after_timeouts(make_stack, provider):
    layers = Timeout(total=1), Retry(attempts=1), RateLimit(concurrent=10, max_wait=0)
    client = make_stack(*layers).wrap(provider.async_openai())
    await ask(client)
    provider.script(*[Reply(hang=True)] * 10)
    late = await asyncio.gather(*(ask(client) for _ in range(10)), return_exceptions=True)
    assert all(isinstance(each, DeadlineExceededError) for each in late)
    provider.always(Reply(delay=0.1))
    assert len(await asyncio.gather(*(ask(client) for _ in range(10)))) == 10


def test_one_slot_serves_calls_one_after_another(make_stack):
    use = using(make_stack(RateLimit(concurrent=1, max_wait=0)))
    assert all(passes(use, 1) for _ in range(1000))


def test_a_dead_workers_slot_is_freed_under_steady_traffic(store, make_stack, provider, clock):
    limit, options = RateLimit(concurrent=2, max_wait=0), {"clock": clock, "lease": 5}
    provider.script(Reply(hang=True))
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: ask(Stack(limit, store=store, **options).wrap(provider.openai()))
    )
    worker.start()
    provider.wait_for_requests(1, timeout=30)
    worker.kill()
    worker.join()
    client, both_fit = make_stack(limit, **options).wrap(provider.openai()), []
    for _ in range(6):
        with ask(client, stream=True):
            both_fit.append(passes(ask, client))
        clock.advance(1)
    assert both_fit == [False] * 5 + [True]


def test_a_refused_call_consumes_nothing(make_stack, provider, clock):
    limit = RateLimit(rpm=2, concurrent=1, max_wait=0)
    client = make_stack(limit, clock=clock).wrap(provider.openai())
    with ask(client, stream=True):
        assert not passes(ask, client)
    assert [passes(ask, client), passes(ask, client)] == [True, False]


def test_a_caller_waits_just_long_enough(make_stack, provider, clock):
    client = make_stack(RateLimit(rpm=2), clock=clock).wrap(provider.openai())
    for _ in range(4):
        ask(client)
        clock.advance(10)
    assert clock.sleeps == [40]


def test_a_wait_past_the_deadline_means_the_fallback_now(make_stack, provider, clock):
    layers = Timeout(total=20), Fallback("b"), RateLimit(rpm=1)
    client = make_stack(*layers, clock=clock).wrap(provider.openai())
    assert [ask(client).model, ask(client).model] == ["a", "b"]
    assert (last_call().fallback_reason, clock.sleeps) == ("rate_limit", [])


async def test_waiting_calls_take_turns_without_a_storm(redis_store, redis_server):
    order = []
    with Stack(RateLimit(concurrent=1), store=redis_store) as stack:

        @stack(model="a", estimate=Usage(1))
        async def work(number):
            order.append(number)
            await asyncio.sleep(0.005)

        await work(-1)
        with redis_server.client() as server:
            server.config_resetstat()
            await asyncio.gather(*map(work, range(60)))
            scripts = server.info("commandstats")["cmdstat_evalsha"]["calls"]
    assert order == list(range(-1, 60))
    assert scripts < 60 * 6


def test_a_lower_limit_for_one_lane_leaves_the_rest_of_the_counter(make_stack, clock):
    limit = RateLimit(tpm=1000, max_wait=0, overrides={"lane": {"batch": {"tpm": 600}}})
    use = using(make_stack(limit, clock=clock))
    with context(lane="batch"):
        assert sum(passes(use, 100) for _ in range(10)) == 6
    assert sum(passes(use, 100) for _ in range(10)) == 4


def test_per_replaces_the_model(make_local_stack, provider):
    limit = RateLimit(rpm=lambda labels: int(labels["tenant"]), per="tenant", max_wait=0)
    client = make_local_stack(limit).wrap(provider.openai())
    for tenant in (1, 2):
        with context(tenant=tenant), suppress(RateLimitExceededError):
            for model in "abc":
                ask(client, model)
    assert provider.count() == 3
