"""Each client, sync and async, plain and streamed, against each kind of fault."""

import asyncio
import gc
import time

import pytest

from resilience import (
    Budget,
    BudgetExceededError,
    DeadlineExceededError,
    Fallback,
    Retry,
    StreamInterruptedError,
    Timeout,
    last_call,
)
from resilience.testing import Reply
from tests.clients.ways import HELLO, ROWS, Caller

plain_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(params=ROWS)
def caller(request, provider):
    return Caller(request.param, provider)


def kinds():
    return [attempt.error_kind for attempt in last_call().attempts]


@plain_and_streamed
@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "seen"])
async def test_a_reply_is_charged_its_usage_once(
    caller, provider, make_local_stack, stream, wrapped
):
    stack = make_local_stack(Budget(daily=10))
    provider.always(Reply(input_tokens=1000, output_tokens=50, cached_tokens=200))

    assert await caller.using(stack, wrapped).text(stream) == HELLO

    record = last_call()
    assert (record.input_tokens, record.output_tokens, record.cached_tokens) == (1000, 50, 200)
    assert (record.status, record.finish_reason, record.cost_estimated) == (
        "success",
        "stop",
        False,
    )
    (status,) = stack.budgets.status()
    assert status.spent == record.total_cost > 0
    assert status.held == 0
    assert provider.count() == 1
    assert record.attempts[0].endpoint == provider.url.removeprefix("http://")


@plain_and_streamed
async def test_faults_get_their_treatment(caller, provider, make_local_stack, clock, stream):
    caller.using(make_local_stack(Fallback(caller.fallback), Retry(attempts=3), clock=clock))

    provider.script(caller.model, Reply(status=500), Reply(status=503), Reply(status=500))
    assert await caller.text(stream) == HELLO
    assert (provider.count(caller.model), provider.count(caller.spare)) == (3, 1)
    assert kinds() == ["server", "server", "server", None]
    assert all(attempt.cost == 0 for attempt in last_call().attempts[:3])

    provider.script(Reply(status=429, retry_after=7))
    assert await caller.text(stream) == HELLO
    assert kinds() == ["rate_limit", None]
    assert clock.sleeps[-1] >= 7

    provider.script(Reply(reset=True))
    assert await caller.text(stream) == HELLO
    assert kinds() == ["connection", None]
    assert last_call().attempts[0].cost_estimated

    provider.script(Reply(status=404))
    assert await caller.text(stream) == HELLO
    assert (kinds(), last_call().used_fallback) == (["not_found", None], True)

    provider.reset()
    provider.script(Reply(status=400))
    with pytest.raises(Exception, match=r"400|BadRequest|ValidationException"):
        await caller.text(stream)
    assert (kinds(), provider.count()) == (["invalid"], 1)


@plain_and_streamed
async def test_a_refusal_sends_nothing(caller, provider, make_local_stack, stream):
    with pytest.raises(BudgetExceededError):
        await caller.using(make_local_stack(Budget(daily=0))).text(stream)
    assert provider.count() == 0


@plain_and_streamed
async def test_a_hung_model_fails_over(caller, provider, make_local_stack, stream):
    await caller.using(make_local_stack()).text(stream)  # so that imports are not timed
    caller.using(
        make_local_stack(Timeout(attempt=0.25), Fallback(caller.fallback), Retry(attempts=1))
    )
    provider.always(
        caller.model, Reply(stall_after=0, keep_alive=0.02) if stream else Reply(hang=True)
    )

    assert await caller.text(stream) == HELLO

    assert kinds() == ["timeout", None]
    await asyncio.to_thread(provider.wait_until_idle)


async def test_a_stream_that_fails_before_content_is_retried(
    caller, provider, make_local_stack, clock
):
    caller.using(make_local_stack(Retry(attempts=4), clock=clock))
    provider.script(Reply(error_after=0, status=503), Reply(cut_after=0), Reply(end_after=0))

    assert await caller.text(stream=True) == HELLO

    assert kinds() == ["server", "connection", "connection", None]


@pytest.mark.parametrize("ending", ["cut_after", "end_after", "error_after"])
async def test_a_broken_stream_is_never_whole(caller, provider, make_local_stack, ending):
    stack = make_local_stack(Fallback(caller.fallback), Retry(attempts=3), Budget(daily=10))
    provider.script(Reply(status=503 if ending == "error_after" else 200, **{ending: 3}))

    with pytest.raises(Exception if ending == "error_after" else StreamInterruptedError):
        await caller.using(stack).text(stream=True)

    assert caller.seen == "Hello from the "
    assert (provider.count(), last_call().status, last_call().cost_estimated) == (1, "error", True)
    (status,) = stack.budgets.status()
    assert (status.spent > 0, status.held) == (True, 0)


async def test_a_stalled_stream_ends_on_time(caller, provider, make_local_stack):
    provider.script(Reply(stall_after=1, keep_alive=0.02))
    stream = await caller.using(make_local_stack(Timeout(idle=0.15))).start(stream=True)
    await caller.read(stream, 1)
    began = time.monotonic()

    with pytest.raises(DeadlineExceededError):
        await caller.read(stream, 1)

    assert time.monotonic() - began < 2
    await asyncio.to_thread(provider.wait_until_idle)


@pytest.mark.parametrize("how", ["close", "drop"])
async def test_an_abandoned_stream_is_charged_an_estimate(caller, provider, make_local_stack, how):
    stack = make_local_stack(Budget(daily=10))
    provider.script(Reply(chunks=100, stall_after=20))
    stream = await caller.using(stack).start(stream=True)
    await caller.read(stream, 5)
    record = stream.record

    gc.disable()
    try:
        if how == "close":
            await caller.close(stream)
        else:
            del stream
            await asyncio.sleep(0.01)  # for a loop to close its async generators
        (status,) = stack.budgets.status()
        await asyncio.to_thread(provider.wait_until_idle)
    finally:
        gc.enable()

    assert (record.cost_estimated, len(record.attempts)) == (True, 1)
    assert record.output_tokens >= 5
    assert (status.spent, status.held) == (record.total_cost, 0)


@plain_and_streamed
async def test_a_reply_without_usage_is_still_charged(caller, provider, make_local_stack, stream):
    provider.always(Reply(usage=None))
    assert await caller.using(make_local_stack()).text(stream) == HELLO

    assert last_call().total_cost > 0
    assert last_call().cost_estimated
