"""Each alert is posted once for the fleet, whatever becomes of the worker that caused it."""

import multiprocessing
import subprocess
import sys
import threading
import time
from datetime import timedelta
from decimal import Decimal

import pytest

from resilience import Budget, Callback, Slack, Stack, StoreUnavailableError, Webhook
from tests.processes import run_in_processes
from tests.servers import RedisServer, wait_until
from tests.telemetry.alerts.hook import PRICES, Answer, spend


def soft(**options):
    return Budget(**{"daily": 1, "enforcement": "soft", **options})


def test_four_processes_through_a_soft_budget_post_two_messages(store, hook):
    def work(_):
        stack = Stack(soft(), store=store, prices=PRICES, alerts=[Slack(hook.url)], history=False)
        for _ in range(50):
            spend(stack, 1)

    run_in_processes(work, 4)

    warning, limit = hook.texts
    assert "has passed 80%: $0.80 of $1.00 spent" in warning
    assert "has reached its soft limit: $1.00 of $1.00 spent" in limit
    assert hook.posts[1].time - hook.posts[0].time >= 1


def test_twenty_keys_and_five_hundred_more_calls_post_one_message(store, hook):
    budget = Budget(daily=100, per="team")
    stack = Stack(budget, store=store, prices=PRICES, alerts=[Slack(hook.url)], history=False)
    spend(stack, 7980, team="search", key="k0")  # so the children inherit a stack in use

    def work(index):
        for call in range(130):
            spend(stack, 1, team="search", key=f"k{index * 5 + call % 5}")

    run_in_processes(work, 4)
    stack.close()

    [text] = hook.texts
    assert "for team='search' has passed 80%" in text


def test_each_tenant_and_day_is_told_by_the_crossing_call_itself(make_stack, hook, clock):
    stack = make_stack(soft(per="tenant"), prices=PRICES, alerts=[Webhook(hook.url)], clock=clock)

    for count, tenant in enumerate("XYX", 1):
        clock.advance(timedelta(days=count == 3))
        spend(stack, 85, tenant=tenant)
        hook.wait_for(count)

    stack.flush()
    told = [(p.json["scope"]["tenant"], p.json["details"]["resets_at"][:10]) for p in hook.posts]
    assert told == [("X", "2027-01-03"), ("Y", "2027-01-03"), ("X", "2027-01-04")]


def test_a_hung_then_failing_webhook_holds_up_neither_calls_nor_spend(make_stack, hook, hurried):
    hook.script += [Answer(500, delay=60), Answer(500)]
    stack = make_stack(soft(daily=0.12), prices=PRICES, alerts=[Webhook(hook.url)])

    spend(stack, 10)
    wait_until(lambda: hook.seen)
    spend(stack, 1)

    assert stack.budgets.status()[0].spent == Decimal("0.11")
    assert len(hook.seen) == 1  # all of which happened while the first post hung
    hook.release.set()
    stack.flush()
    assert hook.kinds == ["budget_warning"]
    assert len({post.headers["webhook-id"] for post in hook.seen}) == 1


def test_an_idle_worker_takes_over_from_one_killed_while_posting(store, make_stack, hook, hurried):
    hook.script.append(Answer(500, delay=60))

    def cross():
        spend(make_stack(soft(), prices=PRICES, alerts=[Webhook(hook.url)]), 85)
        time.sleep(60)

    victim = multiprocessing.get_context("fork").Process(target=cross)
    victim.start()
    try:
        wait_until(lambda: hook.seen)
        spend(make_stack(soft(), prices=PRICES, alerts=[Webhook(hook.url)]), 1)
        time.sleep(1.2)
        assert len(hook.seen) == 1  # a worker that lives keeps its claim
    finally:
        victim.kill()
        victim.join()

    hook.wait_for(1)
    assert hook.kinds == ["budget_warning"]


def test_a_worker_tells_of_what_a_stack_without_alerts_did(make_stack, hook, hurried):
    spend(make_stack(soft(), prices=PRICES, alerts=[Webhook(hook.url)]), 1)

    make_stack().breakers.open("gpt-4o")

    hook.wait_for(1)
    assert hook.kinds == ["breaker_opened"]


def test_a_new_destination_gets_no_old_news(make_stack, hook, clock):
    before = make_stack(soft(), prices=PRICES, clock=clock)
    spend(before, 85)
    before.flush()
    clock.advance(timedelta(minutes=11))

    after = make_stack(soft(), prices=PRICES, alerts=[Webhook(hook.url)], clock=clock)
    spend(after, 20)
    after.flush()

    assert hook.kinds == ["budget_soft_limit"]


def test_only_a_namespaces_first_destinations_look_back(make_stack, hook, clock):
    died_at_once = make_stack(soft(), prices=PRICES, clock=clock)
    spend(died_at_once, 85)
    died_at_once.flush()
    first, added = [], []

    for alerts in ([Webhook(hook.url), first.append], [added.append]):
        clock.advance(60)
        stack = make_stack(soft(), prices=PRICES, alerts=alerts, clock=clock)
        spend(stack, 1)
        stack.flush()

    assert (hook.kinds, len(first), added) == (["budget_warning"], 1, [])


def test_a_function_that_hangs_loses_its_claim(make_stack, hurried, monkeypatch):
    monkeypatch.setattr("resilience.telemetry.alerts.cursor.LONGEST_CLAIM", 0)
    entered, release, seen = threading.Event(), threading.Event(), []

    def run(function, cents):
        pager = Callback(function, name="pager", timeout=0.1)
        spend(make_stack(soft(), prices=PRICES, alerts=[pager]), cents)

    run(lambda _: (entered.set(), release.wait(60)), 85)
    assert entered.wait(10)
    run(seen.append, 1)
    try:
        wait_until(lambda: seen)
    finally:
        release.set()


def test_a_restart_sends_what_was_left_and_repeats_nothing(make_stack, hook, hurried):
    def run(cents):
        with make_stack(soft(), prices=PRICES, alerts=[Webhook(hook.url)]) as stack:
            spend(stack, cents)

    run(85)
    hook.standing = Answer(503)
    run(20)
    hook.standing = Answer()
    run(1)

    assert hook.kinds == ["budget_warning", "budget_soft_limit"]


def test_a_script_delivers_before_it_exits(store, hook):
    hook.script.append(Answer(500))
    code = f"""
from resilience import Budget, Stack, Webhook
from tests.telemetry.alerts.hook import PRICES, spend
alerts = [Webhook({hook.url!r})]
spend(Stack(Budget(daily=1), store={store!r}, prices=PRICES, alerts=alerts, history=False), 85)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)

    assert hook.kinds == ["budget_warning"]


def test_a_flush_delivers_where_no_thread_can_start(make_local_stack, hook, monkeypatch):
    stack = make_local_stack(soft(), prices=PRICES, alerts=[Webhook(hook.url)], history=False)
    start = threading.Thread.start

    def refuse_ours(thread):
        if thread.name.startswith("resilience"):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse_ours)
    spend(stack, 85)
    stack.flush()

    assert hook.kinds == ["budget_warning"]


def test_the_stores_loss_return_and_restore_are_told(hook):
    with RedisServer() as redis:
        url = redis.url.replace("//", "//default:passwordcanary@")
        options = {"store": url, "prices": PRICES, "alerts": [Webhook(hook.url, cost_above=5)]}
        with Stack(Budget(daily=1), **options) as stack:
            spend(stack, 10)
            stack.flush()
            redis.kill()
            for _ in range(5):
                with pytest.raises(StoreUnavailableError):
                    spend(stack, 10)
            hook.wait_for(1)
            assert hook.kinds == ["store_lost"]

            redis.start()
            hook.wait_for(3)

    assert sorted(hook.kinds) == ["store_back", "store_lost", "store_restored"]
    assert all(str(redis.port) in text for text in hook.texts)
    assert not any(b"passwordcanary" in post.body for post in hook.posts)
