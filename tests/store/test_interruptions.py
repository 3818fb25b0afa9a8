"""Event loops, cancellation, interrupts and finalizers lose nothing."""

import asyncio
import contextlib
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilience import (
    Budget,
    Fallback,
    RateLimit,
    Retry,
    Stack,
    Usage,
    context,
    report_usage,
)
from resilience.testing import Reply
from tests.calls import DIME, DIMES, ask, figures
from tests.processes import run_in_processes
from tests.store.helpers import spender

BUDGET = Budget(daily=1000)


def async_spender(stack):
    @stack(model="gpt-4o", estimate=Usage(cost=DIME))
    async def spend():
        await asyncio.sleep(0.001)
        report_usage(Usage(cost=DIME))

    return spend


def test_many_event_loops_at_once_and_in_turn(make_stack):
    stack = make_stack(BUDGET, history=False)
    spend = async_spender(stack)

    async def burst():
        await asyncio.gather(*(spend() for _ in range(10)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: asyncio.run(burst()), range(20)))
    assert figures(stack) == (20, 0, 0)


async def test_cancelling_at_any_await_crosses_no_answers_and_leaves_no_holds(proxy, stack_on):
    stack = stack_on(
        proxy.url,
        RateLimit(concurrent=200, max_wait=0),
        Budget(daily=lambda labels: 99 * (int(labels["tenant"]) % 2), per="tenant"),
        store_timeout=5,
    )
    spend, chance = async_spender(stack), random.Random(47)

    async def call(tenant, after=0.0):
        await asyncio.sleep(after)
        with context(tenant=tenant):
            await spend()

    await call(1)
    proxy.delay = 0.1
    tasks = [asyncio.create_task(call(1, chance.uniform(0, 0.1))) for _ in range(200)]
    for task in tasks:
        asyncio.get_running_loop().call_later(chance.uniform(0, 0.25), task.cancel)
    await asyncio.wait(tasks)
    answers = await asyncio.gather(*map(call, range(200)), return_exceptions=True)
    proxy.delay = 0

    assert any(task.cancelled() for task in tasks)
    refused = [answer and answer.scope["tenant"] for answer in answers]
    assert refused == [None if tenant % 2 else str(tenant) for tenant in range(200)]
    assert {each.held for each in await stack.budgets.astatus()} == {0}


@pytest.mark.parametrize("reply", [Reply(hang=True), Reply(status=429, retry_after=5)])
async def test_a_cancellation_is_never_swallowed(make_stack, provider, reply):
    stack = make_stack(Fallback("b"), Retry(), **DIMES)
    provider.script(reply)
    task = asyncio.create_task(ask(stack.wrap(provider.async_openai())))
    await asyncio.to_thread(provider.wait_for_requests, 1)
    await asyncio.sleep(0.05)

    task.cancel()
    await asyncio.wait([task], timeout=0.5)

    assert task.cancelled()
    assert provider.count() == 1


def test_keyboard_interrupts_at_any_point_leave_the_stack_working(store):
    def work(_):
        stack = Stack(BUDGET, store=store, history=False)
        spend, chance, done = spender(stack, cost=DIME / 100), random.Random(1), 0
        spend()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-3))
                for _ in range(100):
                    spend()
                    done += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
        spend()
        return done + 2, figures(stack)

    ((done, (spent, _, _)),) = run_in_processes(work, 1)
    assert spent >= done * DIME / 100


@pytest.mark.parametrize("waiting_for", ["store", "provider"])
def test_a_keyboard_interrupt_in_a_wait_leaves_no_hold(proxy, provider, stack_on, waiting_for):
    stack = stack_on(proxy.url, Retry(), BUDGET, store_timeout=5, **DIMES)
    client = stack.wrap(provider.openai())
    ask(client, "free")
    provider.always(Reply(hang=True))
    proxy.delay = 0.6 if waiting_for == "store" else 0
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    with pytest.raises(KeyboardInterrupt):
        ask(client)

    signal.signal(signal.SIGINT, before)
    proxy.delay = 0
    spent, held, unconfirmed = figures(stack)
    assert (held, spent + unconfirmed) == (0, 0 if waiting_for == "store" else DIME)


def test_a_finalizer_may_close_a_stream_inside_the_store(store):
    def work(_):
        stack = Stack(BUDGET, store=store, history=False, background=False)

        @stack(model="gpt-4o", estimate=Usage(cost=DIME))
        def stream():
            report_usage(Usage(cost=DIME))
            yield from "ab"

        spend, streams = spender(stack), [stream() for _ in range(300)]
        for each in streams:
            next(each)

        # The collector may run at any call. This closes a stream at each one in the store.
        def interrupt(frame, event, _):
            if streams and "resilience/store" in frame.f_code.co_filename:
                streams.pop().close()

        calls = 0
        sys.setprofile(interrupt)
        while streams:
            calls += bool(spend())
        sys.setprofile(None)
        return calls + 300, figures(stack)

    ((calls, seen),) = run_in_processes(work, 1, timeout=20)
    assert seen == (calls * DIME, 0, 0)
