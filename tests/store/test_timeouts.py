"""The store's timeout is never stretched, and a busy process does not trip it."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from resilience import (
    Budget,
    Retry,
    StoreUnavailableError,
    Usage,
)
from resilience.testing import Reply
from tests.calls import DIME, DIMES, ask, figures
from tests.servers import wait_until
from tests.store.helpers import is_served, spender, timed

HARD = Budget(daily=100)
LENIENT = Budget(daily=100, on_store_error="allow")


@pytest.mark.parametrize("way", ["sync", "async"])
def test_a_dribbling_server_does_not_stretch_the_timeout(proxy, stack_on, way):
    stack = stack_on(proxy.url, HARD)

    @stack(model="gpt-4o", estimate=Usage(cost=DIME))
    async def spend_async():
        pass

    spend = spender(stack) if way == "sync" else lambda: asyncio.run(spend_async())
    spend()
    stack.flush()
    proxy.dribble = 0.05

    assert timed(pytest.raises, StoreUnavailableError, spend) < 0.75
    proxy.dribble = 0


def test_a_slow_name_lookup_does_not_stretch_the_timeout(server, stack_on, monkeypatch):
    look_up, answer = socket.getaddrinfo, threading.Event()
    spender(stack_on("memory://"))()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: answer.wait(9) and look_up(*args))
    spend = spender(stack_on(server.url, HARD))

    assert timed(pytest.raises, StoreUnavailableError, spend) < 1

    answer.set()
    wait_until(lambda: is_served(spend), timeout=2)


def test_busy_threads_are_not_an_outage(server, stack_on):
    def burn():
        until = time.thread_time() + 0.012
        while time.thread_time() < until:
            pass

    stack = stack_on(server.url, HARD)
    spend = spender(stack, burn)
    with ThreadPoolExecutor(100) as pool:
        assert all(pool.map(lambda _: is_served(spend), range(200)))
    assert figures(stack) == (20, 0, 0)


async def test_a_busy_loop_and_a_full_executor_are_not_an_outage(server, stack_on):
    loop, release = asyncio.get_running_loop(), threading.Event()
    spender(stack_on("memory://"))()
    stack = stack_on(server.url, HARD)

    @stack(model="gpt-4o", estimate=Usage(cost=DIME))
    async def spend():
        time.sleep(0.005)

    loop.set_default_executor(ThreadPoolExecutor(1))
    blocked = loop.run_in_executor(None, release.wait, 20)
    loop.call_later(0.001, time.sleep, 0.4)
    await asyncio.gather(*(spend() for _ in range(200)))

    assert not blocked.done()
    release.set()


async def test_a_slow_store_never_blocks_the_loop(proxy, provider, stack_on):
    stack = stack_on(proxy.url, Retry(attempts=1), LENIENT, store_timeout=20, **DIMES)
    client = stack.wrap(provider.async_openai())
    await ask(client)
    provider.always(Reply(status=500))
    loop, stalls = asyncio.get_running_loop(), []

    def wait_for_the_loop():
        turned = threading.Event()
        loop.call_soon_threadsafe(loop.call_later, 0.2, turned.set)
        stalls.append(not turned.wait(10))

    proxy.before_reply = wait_for_the_loop
    errors = await asyncio.gather(*(ask(client) for _ in range(50)), return_exceptions=True)
    proxy.before_reply = lambda: None
    await stack.aflush()
    await asyncio.sleep(0.3)

    assert set(stalls) == {False}
    assert all(isinstance(each, openai.APIError) for each in errors)
