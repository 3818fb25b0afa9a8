"""The servers, processes and guard that the rest of the suite relies on."""

import os
import sys

import psycopg
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests import loopback
from tests.processes import run_in_processes
from tests.servers import RedisServer


def test_redis_can_freeze_restart_and_die():
    with RedisServer("--appendonly", "yes") as server:
        client = server.client(socket_timeout=0.3, retry=Retry(NoBackoff(), 0))
        client.set("kept", 1)
        server.freeze()
        with pytest.raises(redis.TimeoutError):
            client.ping()
        server.thaw()
        server.restart()
        assert client.get("kept") == b"1"
        server.kill()
        with pytest.raises(redis.ConnectionError):
            client.ping()


def test_redis_says_why_it_did_not_start():
    with pytest.raises(AssertionError, match="no-such-option"), RedisServer("--no-such-option", 1):
        pass


def test_postgres_gives_an_empty_database(postgres_url):
    with psycopg.connect(postgres_url) as connection:
        assert connection.execute("SELECT count(*) FROM pg_stat_user_tables").fetchone() == (0,)


def identify(index, word):
    return index, word, os.getpid()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_process_gives_its_result(method):
    first, second = run_in_processes(identify, 2, "hi", method=method)
    assert (first[:2], second[:2]) == ((0, "hi"), (1, "hi"))
    assert len({first[2], second[2], os.getpid()}) == 3


def test_a_failing_process_fails_the_test():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_in_processes(lambda index: 1 / index, 2)


@pytest.mark.parametrize(
    ("event", "args"),
    [("socket.getaddrinfo", ("host.invalid", 443)), ("socket.connect", (None, ("192.0.2.1", 443)))],
)
def test_guard_refuses_other_hosts(event, args):
    # Only the audit event is raised: no socket is opened and no name looked up.
    with pytest.raises(loopback.OutsideLoopbackError):
        sys.audit(event, *args)
    assert loopback.blocked.pop() in ("host.invalid", "192.0.2.1")
