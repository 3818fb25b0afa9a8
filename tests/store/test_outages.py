"""While Redis is away nothing waits long, and afterwards every cent is counted once."""

import logging
import multiprocessing
import os
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from resilience import (
    Breaker,
    Budget,
    CircuitOpenError,
    Fallback,
    RateLimit,
    Retry,
    Stack,
    StoreUnavailableError,
    last_call,
)
from resilience.store import spool
from resilience.testing import Reply
from tests.calls import DIME, DIMES, ask, figures, passes
from tests.servers import free_port, wait_until
from tests.store.helpers import call_in_flight, is_served, spender, timed

HARD = Budget(daily=100)
LENIENT = Budget(daily=100, on_store_error="allow")


def test_a_frozen_store_delays_a_call_once_and_then_not_at_all(server, provider, stack_on):
    stack = stack_on(server.url, Retry(attempts=3, base=0.001), LENIENT, store_timeout=1, **DIMES)
    client = stack.wrap(provider.openai())
    ask(client)
    stack.flush()
    server.freeze()
    provider.script(Reply(status=500), Reply(status=500))

    assert 1 <= timed(ask, client) < 2
    assert len(last_call().attempts) == 3
    assert timed(lambda: [ask(client) for _ in range(3)]) < 1
    server.thaw()


def test_a_hard_budget_refuses_and_soon_stops_waiting(server, provider, stack_on):
    stack = stack_on(server.url, Fallback("b"), Retry(), HARD, store_timeout=0.4, **DIMES)
    client = stack.wrap(provider.openai())
    ask(client)
    server.freeze()

    waits = [timed(pytest.raises, StoreUnavailableError, ask, client) for _ in range(8)]

    assert max(waits) < 0.8
    assert max(waits[3:]) < 0.4
    assert provider.count() == 1
    server.thaw()
    wait_until(lambda: is_served(lambda: ask(client)), timeout=2)
    assert figures(stack)[1:] == (0, 0)


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        (("CONFIG", "SET", "maxmemory", 1), ("CONFIG", "SET", "maxmemory", 0)),
        (("REPLICAOF", "127.0.0.1", free_port()), ("REPLICAOF", "NO", "ONE")),
        (
            ("CONFIG", "SET", "min-replicas-to-write", 1),
            ("CONFIG", "SET", "min-replicas-to-write", 0),
        ),
    ],
    ids=["out-of-memory", "read-only", "no-replicas"],
)
def test_a_store_that_reads_but_cannot_write(server, stack_on, fault, cure, caplog):
    alerts = []
    strict = spender(stack_on(server.url, HARD))
    stack = stack_on(server.url, LENIENT, alerts=[alerts.append])
    lenient = spender(stack)
    server.client().execute_command(*fault)

    assert not any(is_served(strict) for _ in range(10))
    for _ in range(10):
        lenient()
        assert last_call().attempts[0].degraded
    wait_until(lambda: alerts)
    time.sleep(0.5)
    assert [alert.kind for alert in alerts] == ["store_lost"]

    server.client().execute_command(*cure)
    wait_until(lambda: len(alerts) == 2, timeout=3)
    assert alerts[1].kind == "store_back"
    assert figures(stack) == (1, 0, 0)
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def test_spend_is_replayed_on_return_with_no_traffic(server, stack_on):
    spend = spender(stack_on(server.url, LENIENT))
    spend()
    server.freeze()
    for _ in range(20):
        spend()
    server.thaw()

    def spent_in_redis():
        with server.client() as client:
            (key,) = client.keys("*b:usd:daily*")
            return struct.unpack_from("<dd", client.get(key))

    wait_until(lambda: spent_in_redis() == (2.1e9, 0), timeout=2)


def test_flushed_scripts_and_closed_connections_go_unnoticed(server, stack_on):
    alerts = []
    stack = stack_on(server.url, HARD, alerts=[alerts.append])
    spend = spender(stack, lambda: time.sleep(0.01))
    with ThreadPoolExecutor(8) as pool, server.client() as admin:
        for fault in (
            admin.ping,
            admin.script_flush,
            lambda: admin.client_kill_filter(_type="normal"),
        ):
            fault()
            list(pool.map(lambda _: spend(), range(10)))
    stack.flush()

    assert figures(stack) == (3, 0, 0)
    assert alerts == []


@pytest.mark.parametrize("lost", [b"ok\x000\x00", b"\nb1"], ids=["settlement", "admission"])
def test_a_request_whose_reply_is_lost_counts_once(proxy, stack_on, lost):
    stack = stack_on(proxy.url, RateLimit(concurrent=1, max_wait=0), HARD, background=False)
    spend = spender(stack)
    spend()
    proxy.cut_after += lost, lost

    spend()

    assert proxy.cut_after == []
    assert figures(stack) == (2 * DIME, 0, 0)
    spend()


def test_an_admission_that_arrives_after_its_caller_gave_up_holds_nothing(proxy, stack_on):
    stack = stack_on(proxy.url, HARD, store_timeout=0.1)
    spend = spender(stack)
    spend()
    stack.flush()
    proxy.hold_back = b"\nb1"
    assert not is_served(spend)
    proxy.hold_back = None
    stack.flush()

    proxy.release()

    assert proxy.held
    assert figures(stack) == (DIME, 0, 0)


def test_breakers_and_rate_limits_run_on_local_state(server, provider, stack_on):
    alerts = []
    gates = Breaker(errors=2), RateLimit(rpm=3, max_wait=0)
    stack = stack_on(server.url, Retry(attempts=1), *gates, alerts=[alerts.append], **DIMES)
    client = stack.wrap(provider.openai())
    ask(client, "free")
    stack.breakers.open("c")
    server.kill()
    provider.always("a", Reply(status=503))

    for error in openai.APIError, openai.APIError, CircuitOpenError:
        with pytest.raises(error):
            ask(client)

    assert [passes(ask, client, "b") for _ in range(4)] == [True, True, True, False]
    assert not passes(ask, client, "c")
    wait_until(lambda: {"store_lost", "breaker_opened"} == {alert.kind for alert in alerts})


def test_a_live_call_has_its_hold_and_slot_after_an_outage_longer_than_its_lease(server, stack_on):
    gates = RateLimit(concurrent=1, max_wait=0), HARD
    stack, other = (stack_on(server.url, *gates, lease=0.3) for _ in range(2))
    with call_in_flight(stack):
        server.freeze()
        time.sleep(0.6)
        server.thaw()
        wait_until(lambda: figures(other) == (0, DIME, 0), timeout=2)
        assert not passes(spender(other))
    assert figures(other) == (DIME, 0, 0)


def test_a_worker_that_was_taken_for_dead_takes_its_leases_up_again(make_stack, clock):
    gates = RateLimit(concurrent=1, max_wait=0), HARD
    stack, other = (make_stack(*gates, clock=clock) for _ in range(2))
    with call_in_flight(stack):
        stack.close()
        clock.advance(31)
        assert figures(other)[1] == 0
        assert figures(stack) == (0, DIME, 0)
        assert not passes(spender(other))
    assert figures(other) == (DIME, 0, 0)


def test_a_long_outage_keeps_its_spend_on_disk_and_not_in_memory(server, stack_on, monkeypatch):
    monkeypatch.setattr(spool, "PER_FILE", 20)
    stack = stack_on(server.url, Budget(daily=1, enforcement="soft"))
    spend = spender(stack)
    server.kill()
    for _ in range(210):
        spend()
    stack.flush()
    assert len(stack._setup.session._leases.unsent) < 20

    server.start()

    assert figures(stack) == (21, 0, 0)


def test_a_script_that_fails_is_logged_as_such(server, stack_on, caplog):
    stack = stack_on(server.url, HARD)
    server.client().set("resilience:1:{default}:workers", "someone else's")

    with pytest.raises(StoreUnavailableError, match=r"A script failed.*WRONGTYPE"):
        spender(stack)()

    assert "WRONGTYPE" in next(r for r in caplog.records if r.levelno == logging.ERROR).getMessage()


def test_with_no_background_waiting_spend_is_on_disk_before_the_call_returns(server, stack_on):
    def work():
        spend = spender(Stack(LENIENT, store=server.url, background=False, history=False))
        for _ in range(3):
            spend()
        os.kill(os.getpid(), signal.SIGKILL)

    server.kill()
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    server.start()

    assert figures(stack_on(server.url, LENIENT)) == (3 * DIME, 0, 0)


def test_a_server_with_no_room_for_new_connections_is_not_an_outage(server, stack_on):
    spend = spender(stack_on(server.url, HARD, store_timeout=2))
    spend()
    server.client().config_set("maxclients", 1)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: is_served(spend), range(80)))
