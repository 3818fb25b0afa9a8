"""Forks, exits, greenlets and odd hosts lose nothing."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import pytest

from resilience import (
    Budget,
    Retry,
    Stack,
    context,
    last_call,
)
from resilience.core.clock import Clock
from resilience.store.urls import state_folder
from tests.calls import DIME, figures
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
