"""The embedded store is never corrupt, and its errors name the path and the way out."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import resource
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Retry,
    Stack,
    StoreUnavailableError,
    Usage,
    context,
    report_usage,
)
from resilience.store import embedded
from tests.calls import DIME, figures, passes
from tests.processes import run_in_processes
from tests.servers import wait_until
from tests.store.helpers import is_served, spender

BUDGET = Budget(daily=10**6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def is_sound(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_many_processes_create_it_and_share_a_cap(path):
    def work(_):
        spend = spender(Stack(Budget(daily=30), store=f"sqlite:///{path}", history=False))
        return sum(passes(spend) for _ in range(40))

    assert sum(run_in_processes(work, 12)) == 300


def test_stacks_that_take_turns_see_each_others_spend(path, stack_on):
    url = f"sqlite:///{path}"
    stacks = [stack_on(url, Budget(daily=2), background=False) for _ in range(2)]
    spenders = [spender(stack) for stack in stacks]
    assert sum(passes(spend) for _ in range(15) for spend in spenders) == 20


def test_a_script_that_fails_leaves_no_trace(path, stack_on):
    namespace = stack_on(f"sqlite:///{path}", BUDGET)._setup.namespace
    namespace.execute("call('SET', prefix .. 'x', 'kept', 'KEEPTTL')")
    with pytest.raises(StoreUnavailableError, match="midway"):
        namespace.execute("call('SET', prefix .. 'x', 'lost', 'KEEPTTL') error('midway')")
    assert namespace.execute("return call('GET', prefix .. 'x')") == "kept"


async def test_tasks_share_scripts_and_the_cap(path, stack_on, monkeypatch):
    monkeypatch.setattr("resilience.store.leases._RUSH", 60)
    stack, statements = stack_on(f"sqlite:///{path}", Budget(daily=15.1)), []
    spender(stack)()
    stack._setup.namespace.store._commands.db.set_trace_callback(statements.append)

    @stack(model="gpt-4o", estimate=Usage(cost=DIME))
    async def spend():
        await asyncio.sleep(0)
        report_usage(Usage(cost=DIME))

    await asyncio.gather(*(spend() for _ in range(150)))
    assert statements.count("COMMIT") < 50
    assert figures(stack) == (151 * DIME, 0, 0)
    with pytest.raises(BudgetExceededError):
        await spend()


def test_a_slow_listener_holds_up_no_other_thread(path, stack_on, clock):
    told, release = threading.Event(), threading.Event()

    class Slow:
        def state_change(self, breaker, old, new):
            if new.name == "half-open":
                told.set()
                release.wait(30)

    breaker = Breaker(errors=1, cooldown=30, listeners=[Slow()])
    stack = stack_on(f"sqlite:///{path}", Retry(attempts=1), breaker, clock=clock)

    @stack
    def ask(model, error=None):
        if error:
            raise error
        return "done"

    with pytest.raises(ConnectionError):
        ask("gpt-4o", ConnectionError())
    clock.advance(31)
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(ask, "gpt-4o")
        try:
            assert told.wait(10)
            assert pool.submit(ask, "gpt-4o-mini").result(10) == "done"
        finally:
            release.set()
        assert probe.result() == "done"


def test_kill_in_mid_write(path, stack_on):
    url, budgets = f"sqlite:///{path}", (BUDGET, Budget(daily=10**6, per="tenant"))
    fork, chance = multiprocessing.get_context("fork"), random.Random(9)
    spender(stack_on("memory://"))()

    def work(started):
        spend = spender(Stack(*budgets, store=url, history=False, lease=0.2))
        while True:
            with context(tenant=chance.randrange(5)):
                spend()
            started.value = 1

    for _ in range(4):
        flags = [fork.RawValue("b") for _ in range(3)]
        workers = [fork.Process(target=work, args=(flag,)) for flag in flags]
        for worker in workers:
            worker.start()
        try:
            wait_until(lambda flags=flags: all(flag.value for flag in flags))
            time.sleep(chance.uniform(0, 0.05))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    time.sleep(0.25)

    total, *tenants = stack_on(url, *budgets).budgets.status()
    assert is_sound(path)
    assert total.spent == sum(each.spent for each in tenants) > 0
    assert total.held == 0


def test_a_full_disk_refuses_hard_budgets_until_there_is_room(path):
    def work(_):
        stack = Stack(BUDGET, store=f"sqlite:///{path}", history=False)
        spend, served = spender(stack), 1
        spend()
        room = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, room[1]))
        with pytest.raises(StoreUnavailableError, match=f"{path}.*has room.*RESILIENCE_STORE"):
            spend()
        served += sum(is_served(spend) for _ in range(5))
        resource.setrlimit(resource.RLIMIT_FSIZE, room)
        wait_until(lambda: is_served(spend), timeout=2)
        return served + 1, figures(stack)

    assert run_in_processes(work, 1) == [(2, (2 * DIME, 0, 0))]
    assert is_sound(path)


def test_a_read_only_home_stops_only_hard_budgets(monkeypatch, stack_on):
    spender(stack_on("memory://", BUDGET))()

    def work(_):
        hard, other = Stack(BUDGET, history=False), Stack(Breaker(), history=False)
        if os.geteuid() == 0:
            os.seteuid(65534)
        with pytest.raises(StoreUnavailableError, match=f"{home}.*writable.*RESILIENCE_STORE"):
            spender(hard)()
        return [spender(other)() for _ in range(5)]

    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o555)
        monkeypatch.setenv("XDG_STATE_HOME", home)
        assert run_in_processes(work, 1) == [["done"] * 5]


def test_a_file_that_is_not_a_store_is_left_alone(path, stack_on):
    path.write_text("someone's notes\n" * 100)
    with pytest.raises(StoreUnavailableError, match=f"{path}.*Move it aside"):
        spender(stack_on(f"sqlite:///{path}", BUDGET))()
    assert path.read_text() == "someone's notes\n" * 100


def test_a_store_that_stays_locked(path, stack_on, monkeypatch):
    monkeypatch.setattr(embedded, "LOCK_PATIENCE", 0.1)
    stack = stack_on(f"sqlite:///{path}", BUDGET, background=False)
    spender(stack)()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailableError, match="keeps it locked"):
            spender(stack)()
    assert figures(stack) == (DIME, 0, 0)
