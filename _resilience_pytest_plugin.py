"""Pytest fixtures for code that uses llm-resilience.

Pytest loads this in every project that has the package installed, so it lies outside the package
and imports it only when a fixture is used.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from resilience.testing import FakeProvider, TestClock


@pytest.fixture
def fake_provider(monkeypatch: pytest.MonkeyPatch) -> Iterator["FakeProvider"]:
    """A scripted LLM provider on loopback. Clients built during the test reach it by default."""
    from resilience.testing import FakeProvider

    with FakeProvider() as provider:
        for name, value in provider.environ().items():
            monkeypatch.setenv(name, value)
        yield provider


@pytest.fixture
def test_clock() -> "TestClock":
    """A frozen clock, to pass as `Stack(clock=...)`."""
    from resilience.testing import TestClock

    return TestClock()


@pytest.fixture
def resilience_store(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> str:
    """The URL of an empty store, and an empty history. Stacks built during the test use both."""
    folder = tmp_path_factory.mktemp("resilience")
    url = f"sqlite:///{folder / 'store.db'}"
    monkeypatch.setenv("RESILIENCE_STORE", url)
    monkeypatch.setenv("RESILIENCE_HISTORY", f"sqlite:///{folder / 'history.db'}")
    return url
