import gc
import time
from decimal import Decimal

import openai
import pytest
import redis

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Retry,
    Stack,
    Usage,
    context,
    fleet_registry,
    metrics_registry,
)
from resilience.telemetry.metrics import fleet
from resilience.testing import Reply
from tests.processes import run_in_processes
from tests.servers import RedisServer
from tests.telemetry.scrapes import Scrape, caller, chat

AMOUNTS = ("limit", "spent", "held", "unconfirmed", "remaining")


def budget_of(scrape, **labels):
    return [scrape.one(f"budget_{name}", **labels) for name in AMOUNTS]


def test_gauge_status_and_enforcement_agree_after_a_restart(make_stack, store, namespace):
    def earlier_process(_):
        with Stack(Budget(total=400), store=store, namespace=namespace) as stack:
            caller(stack, cost=Decimal(50))()

    run_in_processes(earlier_process, 1)
    stack = make_stack(Budget(total=400), namespace=namespace)

    assert budget_of(Scrape(namespace), period="total", unit="usd") == [400, 50, 0, 0, 350]
    assert stack.budgets.remaining("total") == 350
    with pytest.raises(BudgetExceededError):
        caller(stack, cost=Decimal("350.01"))()
    caller(stack, cost=Decimal(350))()
    assert Scrape(namespace).one("budget_remaining") == 0


def test_held_and_unconfirmed_show_apart(make_local_stack, provider, namespace):
    estimate = Usage(input_tokens=100, output_tokens=100)
    budget = Budget(total=1000, unit="tokens")
    stack = make_local_stack(Retry(attempts=1), budget, estimate=estimate, namespace=namespace)
    seen = []
    provider.script(lambda request: seen.append(Scrape(namespace)) or Reply(reset=True))
    with pytest.raises(openai.APIConnectionError):
        chat(stack.wrap(provider.openai()))

    assert budget_of(seen[0]) == [1000, 0, 200, 0, 800]
    _, spent, held, unconfirmed, remaining = budget_of(Scrape(namespace))
    assert 0 < spent < 200
    assert (held, spent + unconfirmed, remaining) == (0, 200, 800)


def test_a_breaker_has_one_series_through_its_states(make_stack, provider, clock, namespace):
    layers = Retry(attempts=1), Breaker(errors=1, cooldown=30)
    stack, other = (make_stack(*layers, namespace=namespace, clock=clock) for _ in range(2))
    client = stack.wrap(provider.openai())

    def state():
        return Scrape(namespace).one("breaker_state", model="gpt-4o")

    provider.script(Reply(status=503))
    with pytest.raises(openai.InternalServerError):
        chat(client)
    assert state() == 2
    clock.advance(31)
    assert state() == 1
    chat(client)
    assert state() == 0
    other.breakers.open("gpt-4o")
    assert state() == 2


def test_a_paused_key_is_not_an_open_breaker(make_local_stack, provider, namespace):
    stack = make_local_stack(Breaker(), namespace=namespace)
    client = stack.wrap(provider.openai())
    chat(client)
    provider.script(Reply(status=401))
    with pytest.raises(openai.AuthenticationError):
        chat(client)

    scrape = Scrape(namespace)
    assert (scrape.one("breaker_state"), scrape.one("model_paused", cause="auth")) == (0, 1)


def test_budgets_with_the_same_labels_show_the_tightest(make_stack, namespace):
    budgets = Budget(daily=9), Budget(daily=5, timezone="Asia/Tokyo"), Budget(daily=7)
    make_stack(*budgets, Budget(daily=2, only={"plan": "free"}), namespace=namespace)
    make_stack(Budget(monthly=30), namespace=namespace)

    limits = Scrape(namespace).series("budget_limit")
    assert {(each.labels["period"], each.labels["scope"]): each.value for each in limits} == {
        ("daily", ""): 5,
        ("daily", "plan=free"): 2,
        ("monthly", ""): 30,
    }


def test_the_biggest_spenders_are_shown_on_request(make_local_stack, namespace):
    stack = make_local_stack(Budget(total=10, per="tenant"), namespace=namespace)
    for tenant in (1, 3, 2):
        with context(tenant=tenant):
            caller(stack, cost=Decimal(tenant))()

    assert Scrape(namespace).series("budget_spent") == []
    scrape = Scrape(namespace, metrics_registry(top=2))
    spent = {each.labels["scope"]: each.value for each in scrape.series("budget_spent")}
    assert (spent, scrape.total("calls_total")) == ({"tenant=3": 3, "tenant=2": 2}, 3)
    with pytest.raises(ValueError, match="top must be"):
        metrics_registry(top=-1)


def test_an_exporter_needs_only_the_store(make_stack, namespace):
    with make_stack(Breaker(), Budget(total=10), namespace=namespace) as worker:
        caller(worker, cost=Decimal(4))()
    make_stack(Budget(total=1), namespace="elsewhere")

    scrape = Scrape(namespace, fleet_registry(make_stack(namespace=namespace)))
    assert budget_of(scrape) == [10, 4, 0, 0, 6]
    assert (scrape.one("breaker_state"), scrape.one("store_up")) == (0, 1)
    assert "calls_total" not in scrape.text
    assert "elsewhere" not in scrape.text


def test_gauges_go_with_their_stack(namespace):
    stack = Stack(Budget(total=1), store="memory://", namespace=namespace)
    assert Scrape(namespace).one("budget_limit") == 1
    del stack
    gc.collect()
    assert Scrape(namespace).series("budget_limit") == []


def test_a_closed_stack_has_gauges_again_once_it_is_used(make_stack, namespace):
    stack = make_stack(Budget(total=1), namespace=namespace)
    stack.close()
    assert Scrape(namespace).series("store_up") == []
    caller(stack)()
    scrape = Scrape(namespace)
    assert (scrape.total("calls_total"), scrape.one("budget_limit")) == (1, 1)


def test_a_limit_function_that_raises_spares_the_scrape(make_local_stack, namespace, caplog):
    make_local_stack(Budget(total=lambda labels: 1 / 0), namespace=namespace)
    assert Scrape(namespace).one("store_up") == 1
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("own_client", [False, True])
def test_a_scrape_outlasts_a_frozen_store(make_local_stack, namespace, monkeypatch, own_client):
    with RedisServer() as server:
        store = redis.Redis(port=server.port) if own_client else server.url
        timeout = 60 if own_client else 0.1
        options = {"store": store, "store_timeout": timeout, "namespace": namespace}
        stack = make_local_stack(Budget(total=1), **options)
        caller(stack)()
        stack.flush()

        server.freeze()
        with monkeypatch.context() as patch:
            patch.setattr(fleet, "STORE_PATIENCE", 0.5)
            began = time.monotonic()
            scrape = Scrape(namespace)
            assert time.monotonic() - began < 4
        assert (scrape.one("store_up"), scrape.total("calls_total")) == (0, 1)
        assert scrape.series("budget_limit") == []

        server.thaw()
        scrape = Scrape(namespace)
        assert (scrape.one("store_up"), scrape.one("budget_limit")) == (1, 1)
        stack.close()
