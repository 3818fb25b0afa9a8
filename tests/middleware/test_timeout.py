import asyncio
import time

import pytest

from resilience import (
    Breaker,
    Budget,
    DeadlineExceededError,
    Fallback,
    RateLimit,
    Retry,
    Timeout,
    last_call,
)
from resilience.testing import Reply
from tests.calls import DIMES, ask, figures
from tests.servers import wait_until


@pytest.fixture(params=["sync", "async"])
def call(request, provider):
    """Makes one call through a stack, and reads its stream if it has one."""

    async def sync(stack, **options):
        reply = ask(stack.wrap(provider.openai()), **options)
        return list(reply) if options.get("stream") else reply

    async def asynchronous(stack, **options):
        reply = await ask(stack.wrap(provider.async_openai()), **options)
        return [chunk async for chunk in reply] if options.get("stream") else reply

    return sync if request.param == "sync" else asynchronous


async def test_a_hung_primary_leaves_time_for_the_fallback(make_stack, provider, call):
    stack = make_stack(Timeout(total=4), Fallback("b"), Retry(), Breaker(errors=1))
    await call(stack, model="c")
    provider.always("a", Reply(hang=True))
    began = time.monotonic()
    assert (await call(stack)).model == "b"
    assert 1.9 < time.monotonic() - began < 4
    assert last_call().fallback_reason == "timeout"
    assert [each.state for each in stack.breakers.status("a")] == ["open"]


async def test_the_last_attempt_gets_only_what_is_left(make_stack, provider, clock, call):
    provider.always(Reply(hang=True))
    stack = make_stack(Timeout(total=0.5, attempt=0.2), Retry(attempts=9, base=0), clock=clock)
    with pytest.raises(TimeoutError) as late:
        await call(stack)
    record = late.value.record
    assert (record.status, round(record.duration_ms)) == ("timeout", 500)
    assert [each.error_kind for each in record.attempts] == ["timeout", "timeout", "deadline"]


@pytest.mark.parametrize("stream", [False, True])
async def test_keep_alives_reset_nothing(make_local_stack, provider, call, stream):
    provider.always(Reply(stall_after=0, keep_alive=0.02))
    with pytest.raises(DeadlineExceededError):
        await call(make_local_stack(Timeout(total=0.3)), stream=stream)
    provider.wait_until_idle()


async def test_a_slow_first_token_fails_over(make_local_stack, provider, call):
    provider.always("a", Reply(stall_after=0))
    stack = make_local_stack(Timeout(first_token=0.5), Fallback("b"), Retry(attempts=1))
    assert {chunk.model for chunk in await call(stack, stream=True)} == {"b"}


async def test_the_half_share_ends_with_the_first_content(make_local_stack, provider, call):
    stack = make_local_stack(Timeout(total=2), Fallback("b"))
    await call(stack)
    provider.always(Reply(chunks=6, chunk_delay=0.2))
    assert {chunk.model for chunk in await call(stack, stream=True)} == {"a"}


async def test_total_covers_the_reading_of_a_stream(make_local_stack, provider, call):
    provider.always(Reply(chunks=1000, chunk_delay=0.01))
    with pytest.raises(DeadlineExceededError):
        await call(make_local_stack(Timeout(total=0.5, idle=5)), stream=True)


def test_a_slow_reader_is_not_an_idle_provider(make_local_stack, provider, clock):
    client = make_local_stack(Timeout(idle=2), clock=clock).wrap(provider.openai())
    for _ in ask(client, stream=True):
        clock.advance(5)
    assert last_call().status == "success"


def test_sync_code_is_not_interrupted_but_not_tried_again(make_local_stack, clock):
    stack = make_local_stack(Timeout(total=5), Retry(attempts=9), clock=clock)

    @stack(model="a")
    def slow(error):
        clock.advance(6)
        if error:
            raise error
        return "done"

    assert slow(None) == "done"
    with pytest.raises(ConnectionError):
        slow(ConnectionError())
    assert len(last_call().attempts) == 1


async def test_our_own_queue_is_not_held_against_the_model(make_local_stack, provider):
    layers = Timeout(total=2), Fallback("b"), Breaker(errors=1), RateLimit(concurrent=1)
    stack = make_local_stack(*layers)
    client = stack.wrap(provider.async_openai())
    await ask(client)
    provider.always("a", Reply(delay=0.4))
    await asyncio.gather(*(ask(client) for _ in range(4)), return_exceptions=True)
    assert [each.state for each in stack.breakers.status("a")] == ["closed"]


def test_a_stream_left_unread_lets_go_at_its_deadline(make_local_stack, provider, clock):
    stack = make_local_stack(Timeout(total=5), RateLimit(concurrent=1, max_wait=0), clock=clock)
    client = stack.wrap(provider.openai())
    unread = ask(client, stream=True)
    clock.advance(7)
    wait_until(lambda: unread.record.status == "timeout")
    ask(client)
    with pytest.raises(DeadlineExceededError):
        list(unread)


def test_a_deadline_that_passes_at_the_gates_costs_nothing(make_local_stack, provider, clock):
    def slow_limit(labels):
        clock.advance(9)
        return 100

    stack = make_local_stack(Timeout(total=5), Budget(daily=slow_limit), clock=clock, **DIMES)
    with pytest.raises(DeadlineExceededError):
        ask(stack.wrap(provider.openai()))
    assert (provider.count(), figures(stack)) == (0, (0, 0, 0))
