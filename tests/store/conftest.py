import contextlib

import pytest

from resilience import Stack
from tests.servers import RedisServer
from tests.store.helpers import Proxy


@pytest.fixture
def server():
    """A Redis of the test's own, which comes back empty."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def stack_on():
    """`stack_on(store, *layers, **options)`. List it last, so that stacks close before servers."""
    with contextlib.ExitStack() as cleanup:

        def make(store, *layers, **options):
            return cleanup.enter_context(Stack(*layers, store=store, history=False, **options))

        yield make
