"""Calls that may leave no work behind wait for quick observers, and hardly for slow ones."""

import multiprocessing
import threading
import time

import pytest

from resilience import Budget, Slack, Stack, Webhook
from resilience.telemetry import leeway
from tests.telemetry.alerts.hook import PRICES, Answer, spend

SOFT = Budget(daily=1, per="tenant", enforcement="soft")


@pytest.fixture
def eager(make_local_stack):
    def make(**observers):
        return make_local_stack(SOFT, prices=PRICES, history=False, background=False, **observers)

    return make


def test_a_call_returns_with_its_alert_delivered(eager, hook):
    stack = eager(alerts=[Webhook(hook.url)])
    for count in (1, 2):
        spend(stack, 85, tenant=count)
        assert len(hook.posts) == count


def test_a_hung_webhook_is_left_to_the_background_and_to_flush(eager, hook, monkeypatch):
    monkeypatch.setattr(leeway, "MOST", 0.1)
    hook.standing = Answer(delay=30)
    stack = eager(alerts=[Webhook(hook.url, digest=False)])
    began = time.monotonic()
    for tenant in range(10):
        spend(stack, 85, tenant=tenant)
    assert time.monotonic() - began < 5
    assert hook.posts == []

    threading.Timer(0.2, hook.release.set).start()
    stack.flush()
    assert len(hook.posts) == 10


def test_a_slow_sink_falls_behind_and_a_quick_one_does_not(eager, monkeypatch):
    monkeypatch.setattr(leeway, "MOST", 0.3)
    slow, quick, hurry = [], [], threading.Event()
    stack = eager(sinks=[lambda record: (hurry.wait(0.25), slow.append(record)), quick.append])
    for _ in range(20):
        spend(stack, 1, tenant="acme")
    assert len(quick) == 20
    assert len(slow) < 15

    hurry.set()
    stack.flush()
    assert slow == quick


def _run_through(store, url):
    stack = Stack(SOFT, store=store, prices=PRICES, history=False, alerts=[Slack(url)])
    for _ in range(5):
        spend(stack, 6, tenant="acme")


def test_a_pool_that_is_killed_at_its_end_posts_both_messages(store, hook):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(_run_through, [(store, hook.url)] * 4)
    first, second = hook.texts
    assert ("80%" in first, "soft limit" in second) == (True, True)
