import sqlite3
from contextlib import closing

from resilience.history.rows import CALLS
from tests.servers import wait_until
from tests.telemetry.scrapes import chat


def test_history_hears_of_a_call_while_it_runs(make_local_stack, provider, tmp_path):
    path = tmp_path / "history.db"
    stack = make_local_stack(history=f"sqlite:///{path}")
    stack.emit("start")
    stack.flush()

    def statuses():
        with closing(sqlite3.connect(path)) as database:
            return [status for (status,) in database.execute(f"SELECT status FROM {CALLS}")]

    stream = chat(stack.wrap(provider.openai()), stream=True)
    wait_until(lambda: statuses() == ["running"])
    list(stream)
    stack.flush()
    assert statuses() == ["success"]
