"""Chooses the store from what the user gave."""

import os
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from resilience.store.base import Store
from resilience.store.embedded import EmbeddedStore
from resilience.store.redis import RedisStore


def state_folder() -> Path:
    return user_state_path("llm-resilience", appauthor=False)


def open_store(store: Any, timeout: float) -> Store:
    """A store from a URL or a redis-py client. Nothing connects until it is first used."""
    if store is None:
        store = os.environ.get("RESILIENCE_STORE") or f"sqlite:///{state_folder() / 'store.db'}"
    if not isinstance(store, str):
        return RedisStore.from_client(store, timeout)
    url = store.strip()
    if url == "memory://":
        return EmbeddedStore(None)
    if url.startswith("sqlite:///") and (path := url.removeprefix("sqlite:///")):
        return EmbeddedStore(None if path == ":memory:" else Path(path).expanduser().resolve())
    if url.startswith(("redis://", "rediss://", "unix://")):
        return RedisStore.from_url(url, timeout)
    # The URL may hold a password, so it is not quoted.
    raise ValueError(
        "store must be a URL that starts with redis://, rediss://, unix://, sqlite:/// or "
        "memory://, or a redis-py client."
    )
