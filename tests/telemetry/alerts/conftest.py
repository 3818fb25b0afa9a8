import pytest

from tests.telemetry.alerts.hook import Hook


@pytest.fixture
def hook():
    server = Hook()
    yield server
    server.close()


@pytest.fixture
def hurried(monkeypatch):
    """Shorter claims, polls and backoff, here and in forked children."""
    for name, seconds in {
        "cursor.CLAIM": 0.75,
        "courier.POLL": 0.1,
        "courier.FIRST_BACKOFF": 0.02,
    }.items():
        monkeypatch.setattr(f"resilience.telemetry.alerts.{name}", seconds)
