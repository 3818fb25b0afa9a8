"""A store that comes back empty or stale does not hand out the budget again."""

import gc
import threading
import time

import pytest

from resilience import Budget, BudgetExceededError, RateLimit, Stack, context
from resilience.store import memory
from tests.calls import DIME, figures, passes
from tests.processes import run_in_processes
from tests.servers import wait_until
from tests.store.helpers import call_in_flight, is_served, spender

BUDGET = Budget(daily=1)


def spend_on(stack, times):
    spend = spender(stack)
    for _ in range(times):
        spend()
    stack.flush()


def go_back_to_last_save(server):
    server.kill()
    server.start()


@pytest.mark.parametrize("loss", ["flush", "restart"])
def test_the_next_call_meets_the_old_total(server, stack_on, loss):
    alerts = []
    stack = stack_on(server.url, BUDGET, alerts=[alerts.append])
    spend = spender(stack)
    for _ in range(7):
        spend()

    server.client().flushall() if loss == "flush" else server.restart()

    wait_until(lambda: is_served(spend), timeout=2)
    assert [passes(spend) for _ in range(4)] == [True, True, False, False]
    stack.flush()
    assert [alert.kind for alert in alerts].count("store_restored") == 1


def test_an_idle_worker_restores_ledgers_limits_and_declarations(server, stack_on):
    stack = stack_on(server.url, Budget(daily=1, total=5, per="tenant", timezone="Asia/Tokyo"))
    with context(tenant="a:b {c}"):
        spend_on(stack, 3)
    stack.budgets.set("daily", 2, tenant="a:b {c}")
    stack.breakers.open("other")
    before = stack.budgets.status()

    server.restart()
    wait_until(lambda: server.client().exists("resilience:1:{default}:declared"), timeout=2)

    assert stack.budgets.status() == before
    assert len(stack_on(server.url).budgets.status()) == 2
    assert [each.state for each in stack.breakers.status("other")] == ["open"]
    daily = server.client().keys("*daily*")
    assert daily
    assert all(0 < server.client().ttl(key) < 3 * 86400 for key in daily)


@pytest.mark.parametrize("stale", [False, True])
def test_workers_restore_a_total_once_and_new_spend_adds_to_it(server, stack_on, stale):
    early, late = stack_on(server.url, BUDGET), stack_on(server.url, BUDGET)
    spend_on(early, 1)
    if stale:
        server.client().save()
    for total in 3, 6:
        spend_on(early, 1)
        spend_on(late, 1)
        late.close()
        go_back_to_last_save(server)
        wait_until(lambda: is_served(spender(early)), timeout=2)
        assert figures(late) == figures(early) == ((total + 1) * DIME, 0, 0)


def test_a_worker_that_starts_after_the_loss_adds_to_the_old_total(server, stack_on):
    old = stack_on(server.url, BUDGET)
    spend_on(old, 4)
    old.close()
    server.restart()

    spend_on(stack_on(server.url, BUDGET), 2)

    assert figures(old) == (6 * DIME, 0, 0)


def test_calls_in_flight_keep_their_holds_and_are_charged(server, stack_on):
    stack = stack_on(server.url, RateLimit(concurrent=1, max_wait=0), BUDGET)
    with call_in_flight(stack):
        server.restart()
        assert figures(stack) == (0, DIME, 0)
        assert not passes(spender(stack))
    assert figures(stack) == (DIME, 0, 0)


def test_a_call_that_ends_while_the_store_is_down_is_charged(server, stack_on):
    stack = stack_on(server.url, BUDGET)
    with call_in_flight(stack):
        server.kill()
    stack.flush()
    server.start()
    assert figures(stack) == (DIME, 0, 0)


def test_a_stale_store_lets_go_of_holds_that_were_settled_since(server, stack_on):
    stack = stack_on(server.url, BUDGET)
    with call_in_flight(stack):
        server.client().save()
    stack.flush()
    go_back_to_last_save(server)
    assert figures(stack) == (DIME, 0, 0)


@pytest.mark.parametrize("stale", [False, True])
def test_a_reset_is_not_undone_by_a_worker_that_was_idle(server, stack_on, stale):
    stack = stack_on(server.url, BUDGET)
    spend_on(stack, 5)
    if stale:
        server.client().save()

    run_in_processes(lambda _: Stack(store=server.url).budgets.reset() and None, 1)
    time.sleep(1.3)
    go_back_to_last_save(server)

    assert figures(stack) == (0, 0, 0)


def test_a_reset_in_this_process_is_known_at_once(server, stack_on):
    stack = stack_on(server.url, BUDGET)
    spend_on(stack, 5)
    stack_on(server.url).budgets.reset()
    server.client().flushall()
    assert figures(stack) == (0, 0, 0)


def test_a_reset_after_the_loss_stands_against_a_worker_that_wakes_later(server, stack_on):
    asleep, awake = stack_on(server.url, BUDGET), stack_on(server.url, BUDGET)
    spend_on(awake, 1)
    spend_on(asleep, 5)
    asleep.close()
    server.client().flushall()
    run_in_processes(lambda _: spend_on(Stack(BUDGET, store=server.url), 1), 1)
    run_in_processes(lambda _: Stack(store=server.url).budgets.reset() and None, 1)
    assert figures(asleep) == (0, 0, 0)


def test_a_run_keeps_its_ceiling(server, stack_on):
    stack = stack_on(server.url)
    with pytest.raises(BudgetExceededError), stack.run("job", max_cost=0.3):  # noqa: PT012
        spend_on(stack, 3)
        server.client().flushall()
        spend_on(stack, 1)


def test_memory_keeps_the_ledgers_used_last(server, stack_on, monkeypatch):
    monkeypatch.setattr(memory, "MAX_LEDGERS", 250)
    stack = stack_on(server.url, Budget(daily=1, per="tenant"))
    for tenant in range(300):
        with context(tenant=tenant):
            spend_on(stack, 1)
    server.client().flushall()
    assert {int(each.scope["tenant"]) for each in stack.budgets.status()} == {*range(50, 300)}


def test_a_stack_that_is_dropped_stops_watching(server, monkeypatch):
    monkeypatch.setattr("resilience.core.process._LINGER", 0.05)
    before = set(threading.enumerate())
    spend_on(Stack(BUDGET, store=server.url, history=False), 1)

    def left():
        gc.collect()
        return [
            t for t in set(threading.enumerate()) - before if t.name.endswith(("watch", "store"))
        ]

    wait_until(lambda: not left(), timeout=30)


def test_spend_of_a_worker_that_has_gone_is_restored_by_one_that_stays(server, stack_on):
    staying = stack_on(server.url, BUDGET)
    spend_on(staying, 1)
    run_in_processes(lambda _: spend_on(Stack(BUDGET, store=server.url), 9), 1)
    time.sleep(2.2)  # It looks once a second.

    server.restart()

    assert figures(staying) == (1, 0, 0)


def test_a_reset_made_before_the_restoration_stands(server, stack_on):
    worker = stack_on(server.url, BUDGET)
    spend_on(worker, 5)
    worker.close()  # so that it notices nothing until its next call
    server.restart()

    run_in_processes(lambda _: Stack(BUDGET, store=server.url).budgets.reset(), 1)

    assert figures(worker) == (0, 0, 0)
