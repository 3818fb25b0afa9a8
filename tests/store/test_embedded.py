"""The embedded store is never corrupt, and its errors name the path and the way out."""

import contextlib
import multiprocessing
import os
import random
import resource
import sqlite3
import tempfile
import time
from pathlib import Path

import pytest

from resilience import Breaker, Budget, Stack, StoreUnavailableError, context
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
