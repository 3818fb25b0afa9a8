"""Forks, exits, greenlets, cancellation and interruption lose nothing."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from resilience import (
    Budget,
    Fallback,
    RateLimit,
    Retry,
    Stack,
    Usage,
    context,
    last_call,
    report_usage,
)
from resilience.core.clock import Clock
from resilience.store.urls import state_folder
from resilience.testing import Reply
from tests.calls import DIME, DIMES, ask, figures
from tests.processes import run_in_processes
from tests.servers import RedisServer, free_port, is_listening, wait_until
from tests.store.helpers import call_in_flight, spender

ROOT = Path(__file__).parents[2]
BUDGET = Budget(daily=1000)
LENIENT = Budget(daily=1000, on_store_error="allow")

APP = """
import sys, time
from resilience import Budget, Stack, Usage, report_usage

stack = Stack(Budget(daily=1000), history=False)

@stack(model="gpt-4o", estimate=Usage(cost=0.1))
def spend():
    time.sleep(0.001)
    report_usage(Usage(cost=0.1))
"""


def run_python(source, store):
    environment = os.environ | {"RESILIENCE_STORE": store}
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", source]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, timeout=60)
    assert done.stderr.decode() == ""


def test_children_forked_after_first_use_share_nothing_but_the_store(make_stack, tmp_path):
    def note(alert):
        (tmp_path / f"{alert.kind}-{alert.scope['tenant']}").touch()

    soft = Budget(daily=10, per="tenant", enforcement="soft", warn_at=())
    stack = make_stack(BUDGET, soft, alerts=[note], history=False)
    spend = spender(stack)

    def work(index):
        with context(tenant=index):
            return [spend() and last_call().id for _ in range(100)]

    with context(tenant="first"):
        spend()
    ids = [each for batch in (*run_in_processes(work, 4), work(4)) for each in batch]

    assert len(set(ids)) == 500
    assert stack.budgets.status()[0].spent == 501 * DIME
    stack.flush()
    assert len(list(tmp_path.iterdir())) == 5


def test_a_child_that_leaves_by_os_exit_settles_first(make_stack):
    stack = make_stack(BUDGET, history=False)
    spend = spender(stack)
    with call_in_flight(stack):
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    spend()
                    spend()
                finally:
                    os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert figures(stack) == (7 * DIME, 0, 0)


def test_forking_amid_traffic_never_hangs(make_stack):
    stack = make_stack(BUDGET, history=False)
    spend, stop, calls = spender(stack, cost=DIME / 100), threading.Event(), []

    def traffic():
        while not stop.is_set():
            calls.append(spend())

    thread = threading.Thread(target=traffic)
    thread.start()
    try:
        wait_until(lambda: calls)
        children = [run_in_processes(lambda _: spend(), 1, timeout=20) for _ in range(5)]
    finally:
        stop.set()
        thread.join()
    assert figures(stack) == (len(calls + children) * DIME / 100, 0, 0)


def test_the_interpreter_settles_as_it_exits(make_stack, store):
    run_python(APP + "spend(); spend()", store)
    assert figures(make_stack(BUDGET)) == (2 * DIME, 0, 0)


@pytest.mark.parametrize("leaving", ["exit", "kill"])
@pytest.mark.parametrize("keeps_data", ["yes", "no"])
def test_spend_that_waits_outlasts_its_worker(stack_on, leaving, keeps_data):
    with RedisServer("--appendonly", keeps_data) as server:

        def work():
            stack = Stack(LENIENT, store=server.url, history=False)
            with call_in_flight(stack):
                os.kill(server.pid, signal.SIGKILL)
                for _ in range(4):
                    spender(stack)()
            if leaving == "kill":
                time.sleep(0.7)
                os.kill(os.getpid(), signal.SIGKILL)

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        server.restart()

        seen = run_in_processes(lambda _: figures(Stack(LENIENT, store=server.url)), 3)

        assert seen == [(5 * DIME, 0, 0)] * 3
        assert not list(state_folder().rglob("*.json"))


def test_gevent(make_stack, store):
    source = "from gevent import monkey, pool; monkey.patch_all()" + APP
    run_python(source + "pool.Pool(50).map(lambda _: spend(), range(200))", store)
    assert figures(make_stack(BUDGET)) == (20, 0, 0)


@pytest.mark.parametrize("kind", ["sync", "gevent"])
def test_gunicorn_with_preload(redis_store, tmp_path, stack_on, kind):
    serve = "spend()\ndef app(_, start):\n    spend()\n    start('200 OK', [])\n    return []"
    (tmp_path / "app.py").write_text(APP + serve)
    port = free_port()
    options = f"--preload --graceful-timeout 8 -w 2 -k {kind} -b 127.0.0.1:{port} app:app".split()
    environment = os.environ | {"RESILIENCE_STORE": redis_store, "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "gunicorn", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as gunicorn:
        try:
            wait_until(lambda: is_listening(port), timeout=30)
            for _ in range(20):
                urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=5).close()
        finally:
            gunicorn.terminate()
    assert figures(stack_on(redis_store, BUDGET)) == (21 * DIME, 0, 0)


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


@pytest.mark.parametrize("days", [-2, 2])
def test_a_host_with_a_wrong_clock_spends_in_the_stores_period(server, stack_on, days):
    class Wrong(Clock):
        def time(self):
            return time.time() + days * 86400

    right, wrong = stack_on(server.url, LENIENT), stack_on(server.url, LENIENT, clock=Wrong())
    spender(right)()
    spender(wrong)()
    server.freeze()
    spender(wrong)()
    server.thaw()

    assert figures(right) == figures(wrong) == (3 * DIME, 0, 0)
    assert wrong.budgets.status()[0].started_at.date() == datetime.now(UTC).date()


def test_a_serverless_host_settles_before_returning(server, stack_on, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "checkout")

    def work():
        spender(Stack(BUDGET, store=server.url, history=False))()
        os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert figures(stack_on(server.url, BUDGET)) == (DIME, 0, 0)


def test_a_serverless_host_needs_a_shared_store_only_for_budgets(monkeypatch):
    monkeypatch.setenv("K_SERVICE", "checkout")
    with pytest.raises(ValueError, match=r"Cloud Run.*RESILIENCE_STORE"):
        Stack(BUDGET)
    with Stack(Retry(), history=False) as stack:
        assert spender(stack)() == "done"
    assert not state_folder().exists()
