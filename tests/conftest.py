"""Fixtures for the whole suite."""

import contextlib
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests import loopback
from tests.servers import PostgresServer, RedisServer

loopback.clean_environment()
loopback.install_guard()

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _session_state_folder(tmp_path_factory):
    """Covers the fixtures that outlive a test."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    """Give each test its own state folder, and fail it if it tried to leave loopback."""
    # Not mktemp(), which lists all earlier folders each time.
    folder = tempfile.mkdtemp(prefix="state-", dir=tmp_path_factory.getbasetemp())
    monkeypatch.setenv("XDG_STATE_HOME", folder)
    yield
    hosts = loopback.blocked.copy()
    loopback.blocked.clear()
    assert not hosts, f"Something tried to reach {hosts}."


@pytest.fixture(scope="session")
def redis_server():
    """Shared by all tests. One that freezes, kills or reconfigures Redis starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty database."""
    return postgres_server.create_database()


@pytest.fixture
def redis_store(redis_server):
    """The URL of the shared Redis, emptied."""
    from resilience.store.session import sessions

    # A stack that an earlier test left running would put its ledgers back.
    for session in list(sessions.values()):
        session.close()
    with redis_server.client() as client:
        client.flushall()
    return redis_server.url


@pytest.fixture
def embedded_store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store') / 'store.db'}"


@pytest.fixture(params=["embedded", "redis"])
def store(request):
    """The URL of an empty store, of each kind in turn."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def provider(fake_provider):
    """A `FakeProvider`, with the SDKs' and litellm's environment variables pointing at it."""
    return fake_provider


@pytest.fixture
def clock(test_clock):
    return test_clock


@contextlib.contextmanager
def _stack_factory(store):
    from resilience import Stack

    with contextlib.ExitStack() as cleanup:

        def make(*layers, **options):
            stack = Stack(*layers, **{"store": store, **options})
            cleanup.callback(stack.close)
            return stack

        yield make


@pytest.fixture
def make_stack(store):
    """`make_stack(*layers, **options)`: a stack on `store`, closed when the test ends."""
    with _stack_factory(store) as make:
        yield make


@pytest.fixture
def make_local_stack():
    """As `make_stack`, in memory, for tests to which the kind of store is no matter."""
    with _stack_factory("memory://") as make:
        yield make
