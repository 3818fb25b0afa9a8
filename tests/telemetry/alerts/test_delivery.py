"""Filters, retries, digests, signatures and functions."""

import asyncio
import base64
import gc
import hashlib
import hmac
import logging
import threading
import time
import weakref

import pytest

from resilience import Budget, Callback, Slack, Webhook
from resilience.core.clock import Clock
from resilience.core.records import CallRecord
from resilience.store.namespace import Namespace
from resilience.store.urls import open_store
from resilience.telemetry.alerts import Alerts
from tests.servers import free_port, wait_until
from tests.telemetry.alerts.hook import PRICES, Answer, spend


@pytest.fixture
def alerting(make_local_stack):
    def make(*alerts):
        budget = Budget(daily=1, per="tenant", enforcement="soft")
        return make_local_stack(budget, prices=PRICES, alerts=list(alerts), history=False)

    return make


def cross(stack, cents=85, tenant="acme"):
    spend(stack, cents, tenant=tenant)
    stack.flush()


def bare(*destinations):
    namespace = Namespace(open_store("memory://", 1), "default", Clock(), lambda _: None)
    return Alerts(namespace, destinations)


def slow_call():
    record = CallRecord("m", {}, time.time())
    record.duration_ms = 2000
    return record


def test_one_url_with_two_filters_gets_both(alerting, hook):
    both = (Webhook(hook.url, events=[kind]) for kind in ("budget_warning", "budget_soft_limit"))
    limits = []
    cross(alerting(*both, Callback(limits.append, events="budget_soft_limit")), 100)

    assert sorted(hook.kinds) == ["budget_soft_limit", "budget_warning"]
    assert [alert.kind for alert in limits] == ["budget_soft_limit"]


def test_retry_after_is_kept(alerting, hook, hurried):
    hook.script.append(Answer(429, headers={"Retry-After": "1"}))
    cross(alerting(Webhook(hook.url)))

    refused, accepted = hook.seen
    assert accepted.time - refused.time >= 1


@pytest.mark.parametrize("status", [302, 410])
def test_a_refusal_is_logged_and_not_repeated(alerting, hook, caplog, status):
    hook.script.append(Answer(status, "channel_is_archived", {"Location": hook.url}))
    cross(alerting(Webhook(hook.url)), 100)

    assert (len(hook.seen), hook.kinds) == (2, ["budget_soft_limit"])
    assert f"HTTP {status} channel_is_archived. The daily budget" in caplog.text


def test_a_flush_is_bounded_and_a_hung_destination_delays_no_other(hook):
    hook.standing, seen = Answer(delay=60), []
    alerts = bare(Webhook(hook.url, duration_above=1), Callback(seen.append, duration_above=1))
    alerts.handle([slow_call()])

    alerts.flush(timeout=0.3)
    started = time.monotonic()
    alerts.flush()

    assert time.monotonic() - started < 5  # it has been waited for once
    assert (len(seen), hook.posts) == (1, [])
    hook.release.set()
    hook.wait_for(1)
    alerts.close()


@pytest.mark.parametrize(("waiting", "posts"), [(5, 6), (6, 2), (150, 3)])
def test_more_than_five_waiting_become_a_digest(make_stack, hook, waiting, posts):
    hook.script.append(Answer(delay=60))
    seen = []
    budget = Budget(daily=1, per="tenant")
    stack = make_stack(budget, prices=PRICES, alerts=[Webhook(hook.url), seen.append])
    spend(stack, 85, tenant="first")
    wait_until(lambda: hook.seen)
    for number in range(waiting):
        spend(stack, 85, tenant=f"t{number}")
    stack.budgets.status()
    hook.release.set()
    stack.flush()

    tenants = ["first", *(f"t{number}" for number in range(waiting))]
    told = [each for post in hook.posts for each in post.json["alerts"] or [post.json]]
    assert len(hook.posts) == posts
    assert [each["scope"]["tenant"] for each in told] == tenants
    assert [alert.scope["tenant"] for alert in seen] == tenants  # a function gets no digest


def test_a_flood_is_bounded_and_counted(hook, caplog):
    alerts = bare(Slack(hook.url, duration_above=1))
    alerts.handle([slow_call() for _ in range(1500)])
    alerts.flush()
    alerts.close()

    [text] = hook.texts
    assert text.startswith("1,000 alerts: 1,000 slow_call.")
    assert "- and 990 more." in text
    assert alerts.dropped == 500
    assert "500 alerts were dropped" in caplog.text


@pytest.mark.parametrize(
    ("secret", "key"), [("pässword", "pässword".encode()), ("whsec_c2VjcmV0MQ==", b"secret1")]
)
def test_a_webhook_is_signed(alerting, hook, secret, key):
    cross(alerting(Webhook(hook.url, secret=secret, headers={"Authorization": "Bearer t"})))

    [(body, headers, _)] = hook.posts
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    expected = base64.b64encode(hmac.new(key, signed, hashlib.sha256).digest()).decode()
    assert headers["webhook-signature"] == f"v1,{expected}"
    assert abs(int(headers["webhook-timestamp"]) - time.time()) < 60
    assert headers["authorization"] == "Bearer t"


def test_functions_that_look_alike_each_get_their_alerts(make_stack):
    a, b, c, d, shared = [], [], [], [], []
    makers = [lambda alert, to=to: to.append(alert) for to in (c, d)]
    stacks = [
        make_stack(Budget(daily=1), prices=PRICES, alerts=[own.append, maker, shared.append])
        for own, maker in zip((a, b), makers, strict=True)
    ]
    for stack in stacks:
        spend(stack, 45)
    for stack in stacks * 2:
        stack.flush()

    assert [len(each) for each in (a, b, c, d, shared)] == [1] * 5


async def test_an_async_function_is_awaited(alerting):
    seen = []

    async def page(alert):
        await asyncio.sleep(0)
        seen.append(alert.kind)

    stack = alerting(page)
    spend(stack, 85, tenant="acme")
    await stack.aflush()

    assert seen == ["budget_warning"]


def test_a_function_that_raises_is_tried_three_times(alerting, caplog, hurried):
    seen = []

    def broken(alert):
        seen.append(alert.kind)
        raise RuntimeError("tokencanary")

    cross(alerting(broken), 100)

    assert seen == ["budget_warning"] * 3 + ["budget_soft_limit"] * 3
    assert "it raised RuntimeError" in caplog.text
    assert "tokencanary" not in caplog.text


def test_a_function_may_flush_its_own_stack(alerting):
    done = threading.Event()
    stack = alerting(lambda _: (stack.flush(), done.set()))
    spend(stack, 85, tenant="acme")

    assert done.wait(5)


def test_alerts_that_are_dropped_stop_polling():
    alerts = bare(print)
    alerts.handle([slow_call()])
    alerts.flush()
    courier = weakref.ref(alerts._couriers[0])
    del alerts

    wait_until(lambda: gc.collect() >= 0 and courier() is None)


def test_a_test_alert_gives_each_outcome_and_no_url(hook, caplog):
    caplog.set_level(logging.DEBUG)
    hook.script.append(Answer(404, f"no such page: {hook.url}"))
    nowhere = f"http://127.0.0.1:{free_port()}/hookcanary"
    seen = []

    outcomes = bare(Slack(hook.url), Webhook(nowhere), seen.append).test()

    assert [(each.delivered, each.error) for each in outcomes] == [
        (False, "HTTP 404"),
        (False, "no answer (ConnectionRefusedError)"),
        (True, None),
    ]
    assert seen[0].kind == "test"
    assert "hookcanary" not in f"{outcomes} {caplog.text}"
