import json
import logging
import stat
import subprocess
import sys
import threading
import time
from decimal import Decimal

import pytest

from resilience import (
    Budget,
    JsonLinesSink,
    LoggingSink,
    Recorder,
    Stack,
    context,
    last_call,
)
from resilience.telemetry import hub, lanes
from tests.processes import run_in_processes
from tests.servers import wait_until
from tests.telemetry.scrapes import Scrape, caller, chat


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_function_gets_calls_and_an_object_gets_everything(make_local_stack, provider):
    class Own:
        def __init__(self):
            self.waiting, self.flushed = [], []

        def emit(self, event):
            self.waiting.append(event.kind)

        def flush(self):
            self.flushed = self.waiting.copy()

    records, own = [], Own()
    stack = make_local_stack(sinks=[records.append, own])
    with stack.run("job"):
        chat(stack.wrap(provider.openai()))
        stack.emit("state")
    stack.breakers.open("gpt-4o")
    stack.flush()

    assert records == [last_call()]
    assert own.flushed == ["model", "state", "run", "notice"]


def test_records_arrive_by_themselves_and_after_a_close(make_local_stack):
    records = []
    stack = make_local_stack(sinks=[records.append])
    for count in (1, 2):
        caller(stack)()
        wait_until(lambda: len(records) == count)  # noqa: B023
        stack.close()


def test_without_background_work_a_call_returns_delivered(make_local_stack):
    records = []
    caller(make_local_stack(sinks=[records.append], background=False))()
    assert records == [last_call()]


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_raising_sink_harms_nothing(make_local_stack, namespace, caplog, error):
    def broken(record):
        raise error("a secret")

    records = []
    stack = make_local_stack(sinks=[broken, records.append], namespace=namespace)
    for _ in range(5):
        caller(stack)()
    stack.flush()

    assert len(records) == Scrape(namespace).one("sink_errors_total") == 5
    assert caplog.text.count(f"raised {error.__name__}") == 1
    assert "a secret" not in caplog.text


def test_a_hung_sink_delays_nothing_else(make_local_stack, namespace, monkeypatch):
    monkeypatch.setattr(hub, "SINK_PATIENCE", 0.5)
    monkeypatch.setattr(lanes, "MAX_QUEUED", 10)
    release, late, records = threading.Event(), [], []

    def hung(record):
        release.wait(60)
        late.append(record)

    stack = make_local_stack(sinks=[hung, records.append], namespace=namespace, history=False)
    began = time.monotonic()
    for count in range(1, 31):
        caller(stack)()
        stack.flush()
        wait_until(lambda: len(records) == count)  # noqa: B023
    assert time.monotonic() - began < 8, "each flush waited for it"
    scrape = Scrape(namespace)
    assert scrape.total("calls_total") == 30
    assert scrape.one("dropped_events_total", queue="sink") == 20

    release.set()
    wait_until(lambda: late == records[:10])


def test_a_full_stream_counts_what_it_drops(make_local_stack, namespace, monkeypatch):
    monkeypatch.setattr(hub, "MAX_WAITING", 10)
    recorder = Recorder()
    stack = make_local_stack(sinks=[recorder], namespace=namespace)
    for _ in range(1000):
        stack.emit("tick")
    stack.flush()

    dropped = Scrape(namespace).one("dropped_events_total", queue="stream")
    assert 0 < dropped == 1000 - len(recorder.events())


def test_a_sink_may_flush(make_local_stack, caplog):
    records = []
    stack = make_local_stack(sinks=[lambda record: (stack.flush(), records.append(record))])
    caller(stack)()
    stack.flush()
    assert (len(records), caplog.text) == (1, "")


@pytest.mark.parametrize("hangs", [False, True])
def test_exit_delivers_within_a_bound(tmp_path, hangs):
    script = f"""
import time
from resilience import JsonLinesSink, Stack
from resilience.telemetry import hub

hub.SINK_PATIENCE = 1
hung = [lambda record: time.sleep(600)] * {hangs}
stack = Stack(store="memory://", sinks=[*hung, JsonLinesSink("events.jsonl")])
stack(model="gpt-4o")(lambda: None)()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)
    assert [line["kind"] for line in lines_of(tmp_path / "events.jsonl")] == ["model"]


def test_exit_delivers_where_no_thread_can_start():
    script = """
import threading
from prometheus_client import REGISTRY
from resilience import Stack

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

threading.Thread.start = refuse
stack = Stack(store="memory://", sinks=[lambda record: print(record.model)])
stack(model="gpt-4o")(lambda: None)()
print(REGISTRY.get_sample_value("resilience_store_up", {"namespace": "default"}))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert printed.split() == ["1", "gpt-4o"]


async def an_async_sink(record): ...


@pytest.mark.parametrize(
    ("sink", "message"),
    [("a.jsonl", "not a sink"), (Recorder, r"write Recorder\(\)"), (an_async_sink, "is async")],
)
def test_what_is_no_sink_is_refused(sink, message):
    with pytest.raises(TypeError, match=message):
        Stack(store="memory://", sinks=[sink])


def test_processes_share_one_private_file(make_local_stack, tmp_path):
    path = tmp_path / "logs" / "events.jsonl"
    stack = make_local_stack(sinks=[JsonLinesSink(path)], history=False)
    stack.emit("before", "the fork")

    def work(worker):
        for number in range(200):
            stack.emit("work", f"{worker}-{number}", padding="x" * 10_000)

    run_in_processes(work, 4)
    stack.flush()

    lines = lines_of(path)
    assert len(lines) == len({line["name"] for line in lines}) == 801
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_lines_hold_any_metadata_and_follow_rotation(make_local_stack, tmp_path):
    path = tmp_path / "events.jsonl"
    stack = make_local_stack(Budget(total=1, enforcement="soft"), sinks=[JsonLinesSink(path)])
    path.rename(tmp_path / "old")
    with context(step=2, metadata={"client": object(), "score": float("nan"), "text": "a\nb"}):
        caller(stack, cost=Decimal("0.9"))()
    stack.flush()

    by_kind = {line["kind"]: line for line in lines_of(path)}
    call, warning = by_kind["model"], by_kind["notice"]
    assert (call["version"], call["id"], call["step"]) == (1, last_call().id, "2")
    assert call["data"]["total_cost"] == "0.9"
    assert call["metadata"] == {"client": "<object>", "score": "nan", "text": "a\nb"}
    assert (warning["name"], Decimal(warning["data"]["spent"])) == (
        "budget_warning",
        Decimal("0.9"),
    )


def test_a_path_that_cannot_be_written_fails_at_once(tmp_path):
    with pytest.raises(IsADirectoryError):
        JsonLinesSink(tmp_path)


def test_the_log_has_one_line_for_each_event(make_local_stack, caplog):
    caplog.set_level(logging.INFO, "resilience.events")
    stack = make_local_stack(sinks=[LoggingSink()])
    with context(tenant="a\nb"):
        stack.emit("note", "%s\nforged", size=3)
    with pytest.raises(KeyError), stack.span("tool", "search"):
        raise KeyError
    stack.flush()

    note, tool = caplog.records
    assert (note.levelname, tool.levelname) == ("INFO", "WARNING")
    assert "\n" not in note.getMessage()
    assert note.event["data"] == {"size": 3}
    assert tool.getMessage().startswith("tool 'search': KeyError in ")
