import subprocess
import threading
from decimal import Decimal

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Cache,
    Fallback,
    Price,
    RateLimit,
    Retry,
    UnknownPriceError,
    context,
    last_call,
)
from resilience.telemetry.metrics.instruments import SECONDS, Timings
from resilience.testing import Reply
from tests.processes import run_in_processes
from tests.servers import RedisServer
from tests.telemetry.scrapes import Scrape, caller, chat


def test_an_outage_is_counted_with_no_flush(make_local_stack, provider, clock, namespace):
    stack = make_local_stack(
        Fallback("gpt-4o-mini"),
        Retry(attempts=3),
        Breaker(errors=3),
        prices={"gpt-4o-mini": Price(input=2, output=8)},
        namespace=namespace,
        clock=clock,
    )
    provider.always("gpt-4o", Reply(status=503))
    provider.always("gpt-4o-mini", Reply(input_tokens=1000, output_tokens=500, cached_tokens=200))
    client = stack.wrap(provider.openai())
    chat(client)
    chat(client)

    scrape = Scrape(namespace)
    assert scrape.one("calls_total", model="gpt-4o", status="success") == 2
    assert scrape.one("calls_total", model="gpt-4o", status="error") == 0
    assert scrape.one("attempts_total", model="gpt-4o", outcome="server") == 3
    assert scrape.one("attempts_total", model="gpt-4o-mini", outcome="success") == 2
    assert scrape.total("attempts_total") == provider.count()
    assert scrape.total("attempt_duration_seconds_count") == provider.count()
    assert scrape.total("retries_total") == scrape.one("retries_total", model="gpt-4o") == 2
    assert scrape.one("fallbacks_total", to_model="gpt-4o-mini", reason="error") == 2
    assert scrape.one("refusals_total", model="gpt-4o", reason="breaker") == 1
    assert scrape.total("tokens_total", type="input") == 2000
    assert scrape.total("tokens_total", type="output") == 1000
    assert scrape.total("cached_tokens_total") == 400
    assert scrape.one("cost_usd_total", model="gpt-4o-mini") == scrape.total("cost_usd_total")
    assert scrape.total("cost_usd_total") == pytest.approx(0.012)
    assert scrape.one("notices_total", kind="breaker_opened") == 1
    assert scrape.total("call_duration_seconds_sum") == pytest.approx(sum(clock.sleeps), abs=1e-3)

    check = subprocess.run(
        ["promtool", "check", "metrics"], input=scrape.text, text=True, capture_output=True
    )
    assert (check.returncode, check.stderr) == (0, "")


def test_failed_and_refused_calls(make_local_stack, provider, namespace):
    stack = make_local_stack(Budget(total=1, unit="calls"), namespace=namespace)
    client = stack.wrap(provider.openai())
    provider.script(Reply(status=400))
    with pytest.raises(openai.BadRequestError):
        chat(client)
    stack.budgets.set("total", 0)
    with pytest.raises(BudgetExceededError):
        chat(client)

    scrape = Scrape(namespace)
    assert scrape.one("calls_total", status="error") == 2
    assert scrape.total("attempts_total") == scrape.one("attempts_total", outcome="invalid") == 1
    assert scrape.one("refusals_total", reason="budget") == 1


def test_a_stream_counts_when_it_ends(make_local_stack, provider, namespace):
    stream = chat(make_local_stack(namespace=namespace).wrap(provider.openai()), stream=True)
    assert Scrape(namespace).total("calls_total") == 0
    list(stream)

    scrape = Scrape(namespace)
    assert scrape.total("calls_total") == scrape.one("time_to_first_token_seconds_count") == 1
    waited = stream.record.time_to_first_token_ms / 1000
    assert scrape.one("time_to_first_token_seconds_sum") == pytest.approx(waited)


def test_only_queueing_is_a_rate_limit_wait(make_local_stack, provider, clock, namespace):
    limit = RateLimit(rpm=2, max_wait=120)
    stack = make_local_stack(Retry(), limit, namespace=namespace, clock=clock)
    client = stack.wrap(provider.openai())
    provider.script(Reply(status=503))
    chat(client)
    assert Scrape(namespace).total("rate_limit_wait_seconds_count") == 0

    chat(client)
    scrape = Scrape(namespace)
    assert scrape.one("rate_limit_wait_seconds_count") == 1
    assert 59 < scrape.one("rate_limit_wait_seconds_sum") < 61


def test_a_cache_hit_costs_nothing(make_local_stack, provider, namespace):
    stack = make_local_stack(Cache(), namespace=namespace)
    for _ in range(3):
        chat(stack.wrap(provider.openai()), temperature=0)

    scrape = Scrape(namespace)
    assert (scrape.total("calls_total"), scrape.total("cache_hits_total")) == (3, 2)
    assert scrape.total("tokens_total", type="input") == 10


def test_an_unknown_price_is_counted_and_is_not_zero(make_stack, provider, namespace):
    hard = make_stack(Budget(daily=1), namespace=namespace)
    with pytest.raises(UnknownPriceError):
        chat(hard.wrap(provider.openai()), "homemade")
    assert provider.count() == Scrape(namespace).total("unknown_cost_calls_total") == 0

    soft = make_stack(Budget(daily=1, enforcement="soft"), namespace=namespace)
    chat(soft.wrap(provider.openai()), "homemade")
    assert last_call().total_cost is None
    scrape = Scrape(namespace)
    assert scrape.one("unknown_cost_calls_total", model="homemade") == 1
    assert scrape.one("refusals_total", reason="price") == 1


def test_calls_admitted_without_the_store(make_local_stack, namespace):
    with RedisServer() as redis:
        budget = Budget(daily=1, on_store_error="allow")
        ask = caller(make_local_stack(budget, store=redis.url, namespace=namespace))
        ask()
        redis.kill()
        for _ in range(10):
            ask()
        assert Scrape(namespace).one("degraded_calls_total") == 10


def test_tenants_add_no_series(make_local_stack, namespace):
    gates = Breaker(per=("model", "tenant")), Budget(daily=1, per="tenant")
    ask = caller(make_local_stack(*gates, namespace=namespace, history=False))
    with context(tenant="first"):
        ask()
    before = len(Scrape(namespace).samples)
    for tenant in range(10_000):
        with context(tenant=tenant):
            ask()

    scrape = Scrape(namespace)
    assert (len(scrape.samples), scrape.total("calls_total")) == (before, 10_001)


@pytest.mark.parametrize(("options", "cap"), [({}, 100), ({"max_label_values": 5}, 5)])
def test_model_names_are_capped(make_local_stack, namespace, options, cap):
    ask = caller(make_local_stack(Breaker(), namespace=namespace, history=False, **options))
    for number in range(1000):
        ask(model=f"model-{number}")
    ask(model="model-0")

    scrape = Scrape(namespace)
    assert scrape.values_of("model") == {"other", *(f"model-{n}" for n in range(cap))}
    assert scrape.total("calls_total", model="other") == 1000 - cap
    assert scrape.total("calls_total", model="model-0") == 2


@pytest.mark.parametrize("name", ['a"} 1\nfake_total{x="', "back\\slash", "模型", "lone\ud800"])
def test_odd_model_names_stay_text(make_local_stack, namespace, name):
    caller(make_local_stack(Breaker(), namespace=namespace))(model=name)
    assert Scrape(namespace).values_of("model") == {name.replace("\ud800", "?")}


def test_stacks_share_a_namespace_or_keep_apart(make_local_stack, namespace):
    names = (namespace, namespace, f"{namespace}-2")
    stacks = [make_local_stack(namespace=name) for name in names]
    for stack in stacks:
        caller(stack)()
    stacks[0].close()
    assert [Scrape(name).total("calls_total") for name in names] == [2, 2, 1]


def test_nested_stacks_count_a_call_once(make_local_stack, provider, namespace):
    seen = []
    outer = make_local_stack(namespace=namespace)
    inner = make_local_stack(namespace=namespace, sinks=[seen.append])
    with outer.run("job"):
        chat(inner.wrap(provider.openai()))
    inner.flush()
    assert Scrape(namespace).total("calls_total") == len(seen) == 1


def test_threads_and_scrapes_lose_nothing(make_local_stack, namespace):
    ask = caller(make_local_stack(namespace=namespace, history=False), cost=Decimal("0.25"))
    threads = [threading.Thread(target=lambda: [ask() for _ in range(500)]) for _ in range(6)]
    for thread in threads:
        thread.start()
    totals = []
    while any(thread.is_alive() for thread in threads):
        totals.append(Scrape(namespace).total("calls_total"))

    scrape = Scrape(namespace)
    assert totals == sorted(totals)
    assert (scrape.total("calls_total"), scrape.total("cost_usd_total")) == (3000, 750)


def test_a_child_forked_during_scrapes_can_count(make_local_stack, namespace):
    ask = caller(make_local_stack(namespace=namespace, history=False))
    ask()
    stop = threading.Event()

    def scrape_on():
        while not stop.is_set():
            Scrape(namespace)

    def work(_):
        before = Scrape(namespace).total("calls_total")
        ask()
        return Scrape(namespace).total("calls_total") - before

    scraper = threading.Thread(target=scrape_on)
    scraper.start()
    try:
        assert run_in_processes(work, 3, timeout=30) == [1, 1, 1]
    finally:
        stop.set()
        scraper.join()


@given(st.lists(st.sampled_from(SECONDS) | st.integers(0, 2**13).map(lambda n: n / 8), min_size=1))
def test_timings_land_where_observe_would_put_them(seconds):
    ours, theirs = (Histogram("h", "", ["a"], registry=None, buckets=SECONDS) for _ in range(2))
    timings = Timings(ours, "x")
    for each in seconds:
        timings.append(each * 1000)
        theirs.labels("x").observe(each)
    timings.publish()

    def figures(histogram):
        (family,) = histogram.collect()
        return [each.value for each in family.samples if each.name != "h_created"]

    assert figures(ours) == pytest.approx(figures(theirs))
