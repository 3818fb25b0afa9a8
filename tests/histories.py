"""Fixtures for tests of the history, which run on SQLite and on PostgreSQL."""

import pytest

from resilience import History, context, last_call
from tests.calls import MESSAGES, PRICES


@pytest.fixture(params=["sqlite", "postgres"])
def history_url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'history' / 'history.db'}"


@pytest.fixture
def keeping(history_url, make_local_stack):
    """`keeping(*layers, **options)`: a stack on `history_url`. It takes `History`'s options too."""

    def make(*layers, **options):
        own = {name: options.pop(name) for name in History.model_fields if name in options}
        options = {"history": History(url=history_url, **own), "prices": PRICES, **options}
        return make_local_stack(*layers, **options)

    return make


@pytest.fixture
def call(provider):
    """`call(stack, model, options, **labels)` makes a real call, and gives its record."""
    with provider.openai(max_retries=0) as sdk:

        def call(stack, model="a", options=None, **labels):
            request = {"model": model, "messages": MESSAGES, **(options or {})}
            with context(**labels):
                reply = stack.wrap(sdk).chat.completions.create(**request)
            if request.get("stream"):
                list(reply)
            return last_call()

        yield call


def bytes_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def stored_bytes(url, tmp_path):
    """All that the database holds: SQLite's very files, or every row in PostgreSQL."""
    if url.startswith("sqlite"):
        return bytes_in(tmp_path / "history")
    import psycopg

    with psycopg.connect(url) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        rows = [connection.execute(f"TABLE {name}").fetchall() for (name,) in tables.fetchall()]
    return repr(rows).encode()
