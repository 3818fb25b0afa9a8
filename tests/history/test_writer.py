"""What is written, and that nothing is lost on the way."""

import gc
import io
import json
import os
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from decimal import Decimal

import openai
import pytest

from resilience import (
    Budget,
    BudgetExceededError,
    Fallback,
    History,
    HistoryUnavailableError,
    NotInHistoryError,
    Price,
    Retry,
    Stack,
    Timeout,
    Usage,
    context,
    last_call,
    report_usage,
)
from resilience.history import database, writer
from resilience.testing import Reply, TestClock, ToolCall
from tests.calls import MESSAGES, PRICES, ask, dime
from tests.histories import stored_bytes
from tests.processes import run_in_processes
from tests.servers import PostgresServer


def eventually(check):
    deadline = time.monotonic() + 30
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_a_call_comes_back_as_it_was(keeping, call, provider, clock):
    stack = keeping(Fallback("b"), Retry(attempts=2), clock=clock)
    provider.script("a", Reply(status=429), Reply(status=503))
    provider.script("b", dime(cached_tokens=7, tool_calls=[ToolCall("search", {})]))
    options = {"temperature": 0.2, "max_tokens": 50}
    with stack.run("job"):
        record = call(stack, "a", options, tenant="acme", plan="pro", metadata={"ticket": 7})

    stored = stack.history.get(record.id)

    assert stored.to_dict() == record.to_dict() | {"details": "stored"}
    assert (stored.parameters, stored.metadata, stored.depth) == (options, {"ticket": 7}, 1)
    assert [each.http_status for each in stored.failed_attempts] == [429, 503]
    assert (stored.successful_attempt.model, stored.tool_calls) == ("b", ("search",))
    assert (stored.rate_limited, stored.truncated, stored.content_filtered) == (True, False, False)


def test_every_field_of_a_record_is_stored(keeping, call):
    stack = keeping(Budget(daily=1))
    record = call(stack, options={"stream": True})
    stored = stack.history.get(record.id)

    for made, found in ((record, stored), (record.attempts[0], stored.attempts[0])):
        names = {
            name for kind in type(made).__mro__ for name in vars(kind).get("__annotations__", ())
        }
        for name in (names | set(vars(made))) - {"attempts"}:
            assert name in vars(found) or not hasattr(made, name) or name in ("FIELDS", "content")
            assert name == "FIELDS" or getattr(found, name) == getattr(made, name), name


def test_views_of_cut_filtered_and_refused_calls(keeping, call, provider):
    stack = keeping(Budget(daily=1, only={"plan": "free"}), estimate=Usage(input_tokens=20_000))
    provider.script(Reply(finish_reason="length"), Reply(finish_reason="content_filter"))
    call(stack), call(stack)
    with pytest.raises(BudgetExceededError):
        call(stack, plan="free")

    cut, filtered, refused = stack.history

    assert (cut.truncated, filtered.content_filtered) == (True, True)
    assert cut.tokens_per_second == 5000 / cut.attempts[0].duration_ms
    assert [each.short_circuited_by for each in refused.short_circuited_attempts] == ["budget"]
    assert (refused.status, refused.failed_attempts, refused.total_cost) == ("error", [], 0)
    assert (refused.successful_attempt, refused.tokens_per_second) == (None, None)


def test_a_timeout_is_a_status_of_its_own(keeping, call, provider):
    stack = keeping(Timeout(total=0.5))
    call(stack)
    provider.script(Reply(hang=True))
    with pytest.raises(TimeoutError):
        call(stack)

    assert [each.status for each in stack.history] == ["success", "timeout"]


def test_money_is_exact_from_attodollars_to_thousands(keeping):
    stack = keeping()
    costs = [Decimal("0.000000000000000001"), Decimal("12345.678901234567890123")]

    @stack
    def spend(cost, model="a"):
        report_usage(Usage(input_tokens=1, cost=cost, web_searches=2))

    for cost in costs:
        spend(cost)

    assert [each.total_cost for each in stack.history] == costs
    assert stack.history.figures().cost == Decimal("12345.678901234567890124")
    assert stack.history.latest()[0].attempts[0].usage == last_call().attempts[0].usage


@pytest.mark.parametrize("text", ["a\0b", "\ud800", "🙂" * 512, "'); DROP TABLE x; -- %s ?"])
def test_any_label_can_be_stored_and_found(keeping, call, text):
    stack = keeping()
    call(stack, tenant=text[:-1] + "x")
    with stack.run(text):
        record = call(stack, tenant=text, agent=text, version=text, metadata={text: text})

    assert [each.id for each in stack.history.tenant(text).agent(text)] == [record.id]
    assert stack.history.trace(record.id).calls == 1


def test_odd_metadata_costs_only_itself(keeping, call):
    stack, loop = keeping(), []
    loop.append(loop)
    odd = call(stack, metadata={"lock": threading.Lock(), 3: float("nan"), "n": Decimal("1.5")})
    endless = call(stack, metadata={"loop": loop})

    assert stack.history.get(odd.id).metadata == {"lock": "<lock>", "3": "nan", "n": "1.5"}
    assert "not_stored" in stack.history.get(endless.id).metadata


def test_namespaces_are_apart(keeping, call):
    ours, theirs = keeping(), keeping(namespace="other")
    record = call(theirs)
    theirs.flush()

    assert (ours.history.count(), ours.history.purge(), theirs.history.count()) == (0, 0, 1)
    with pytest.raises(NotInHistoryError):
        ours.history.get(record.id)


def test_records_are_written_without_a_flush(keeping, call):
    record = call(keeping())

    assert eventually(keeping().history.latest)[0].id == record.id


def test_a_long_call_is_running_and_then_is_not(keeping, call, provider):
    stack, release = keeping(), threading.Event()
    provider.script(dime(wait_for=release))
    thread = threading.Thread(target=call, args=(stack,))
    thread.start()
    try:
        eventually(stack.history.status("running").latest)
        assert stack.history.figures().running == 1
    finally:
        release.set()
        thread.join()

    assert [(each.status, each.total_cost) for each in stack.history] == [
        ("success", Decimal(".1"))
    ]


def test_a_dead_workers_call_and_run_do_not_stay_running(keeping, history_url, provider):
    provider.script(Reply(hang=True))
    script = (
        "import openai, resilience\n"
        "with resilience.Stack(store='memory://').run('job'):\n"
        "    openai.OpenAI().chat.completions.create(model='gpt-4o', messages=[])"
    )
    environment = os.environ | {"RESILIENCE_HISTORY": history_url}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as worker:
        try:
            [running] = eventually(keeping().history.status("running").latest)
        finally:
            worker.send_signal(signal.SIGKILL)
    clock = TestClock(running.started_at)
    clock.advance(90)
    history = keeping(clock=clock).history

    assert [(each.status, each.error_kind) for each in history] == [("error", "lost")]
    assert (history.figures().errors, history.figures().running) == (1, 0)
    top = history.trace(running.id)
    assert (top.name, top.status, top.certainty) == ("job", "error", "incomplete")


def test_four_processes_export_what_the_ledger_has(history_url, store, provider, tmp_path):
    stack = Stack(Budget(total=100), store=store, history=history_url)
    provider.always(
        lambda request: Reply(input_tokens=len(str(request.body)), text="A private reply")
    )

    def work(index):
        client = stack.wrap(provider.openai(api_key="the-private-key"))
        for n in range(50):
            messages = [{"role": "user", "content": "A private prompt" + "!" * (n * index)}]
            client.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=9)

    run_in_processes(work, 4)
    file = io.StringIO()
    with stack:
        stack.history.export(file)
        [ledger] = stack.budgets.status()

    rows = [json.loads(line) for line in file.getvalue().splitlines()]
    assert len({row["id"] for row in rows}) == len(rows) == 200
    assert sum(Decimal(row["total_cost"]) for row in rows) == ledger.spent > 0
    on_disk = stored_bytes(history_url, tmp_path)
    assert rows[0]["id"].encode() in on_disk
    assert b"private" not in on_disk


def test_totals_stay_exact_while_processes_write_at_once(keeping, monkeypatch):
    monkeypatch.setattr("resilience.history.totals.STEP", 5)
    stack = keeping()
    spend = stack(lambda model: report_usage(Usage(input_tokens=1000)))

    def work(_):
        for _ in range(20):
            for _ in range(3):
                spend("a")
            stack.flush()

    run_in_processes(work, 4)

    assert (stack.history.count(), stack.history.figures().cost) == (240, 24)


def test_a_silent_database_holds_up_only_the_first_flush(make_local_stack, call):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://127.0.0.1:{silent.getsockname()[1]}/x?connect_timeout=2"
        stack = make_local_stack(history=url, background=False)
        call(stack)
        began = time.monotonic()
        for _ in range(5):
            call(stack)

        assert time.monotonic() - began < 5 * 2


def test_a_fork_neither_repeats_nor_loses_the_parents_calls(keeping, call, provider):
    stack = keeping()
    call(stack)
    stack.flush()
    call(stack)

    run_in_processes(lambda _: ask(stack.wrap(provider.openai())) and None, 3)
    call(stack)

    assert stack.history.count() == 6


COLD_START = """
import os, sys, time
from resilience import Stack, Usage, report_usage

stack = Stack(store="memory://", background=sys.argv[1] != "killed")
spend = stack(lambda model: report_usage(Usage(input_tokens=5)))
spend("gpt-4o")
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
if sys.argv[1] == "forked":
    while "sqlalchemy" not in sys.modules:
        time.sleep(0.001)
    if not os.fork():
        spend("gpt-4o")
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize(("ending", "calls"), [("exit", 1), ("killed", 1), ("forked", 2)])
def test_nothing_is_lost_before_sqlalchemy_has_loaded(keeping, history_url, ending, calls):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", COLD_START, ending]
    environment = os.environ | {"RESILIENCE_HISTORY": history_url}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    assert (done.stderr, keeping().history.count()) == ("", calls)


def test_what_an_exit_cannot_write_is_counted_in_the_log(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"RESILIENCE_HISTORY": f"sqlite:///{tmp_path}/file/history.db"}
    command = [sys.executable, "-c", COLD_START, "exit"]

    done = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "The process is ending, and loses 1 records." in done.stderr


def test_the_caller_imports_no_sqlalchemy_and_current_tables_need_no_alembic(
    keeping, call, history_url
):
    with keeping() as stack:
        call(stack)
    watch = (
        "import sys, threading\n"
        "def watch(event, args):\n"
        "    if event == 'import' and args[0] in ('sqlalchemy', 'alembic'):\n"
        "        print(args[0], threading.current_thread().name)\n"
        "sys.addaudithook(watch)"
    )
    command = [sys.executable, "-c", watch + COLD_START + "stack.flush()", "exit"]
    environment = os.environ | {"RESILIENCE_HISTORY": history_url}
    [line] = subprocess.check_output(command, env=environment, text=True).splitlines()

    assert line.startswith("sqlalchemy resilience-")


def test_a_forked_child_leaves_the_parents_connection_alone(make_local_stack, call, postgres_url):
    stack = make_local_stack(history=postgres_url)
    call(stack)
    stack.flush()
    writing = stack._setup.telemetry.writer.database
    before = writing.run("SELECT pg_backend_pid()")

    run_in_processes(lambda _: gc.collect(), 1)

    assert writing.run("SELECT pg_backend_pid()") == before


def test_files_are_for_their_owner_and_come_with_the_first_call(tmp_path, make_local_stack, call):
    folder = tmp_path / "new"
    stack = make_local_stack(history=f"sqlite:///{folder}/history.db")
    assert stack.history.count() == 0
    assert not folder.exists()

    call(stack)
    stack.flush()

    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


def test_an_outage_of_postgres_loses_nothing(make_local_stack, call, caplog):
    with PostgresServer() as server:
        url = server.create_database().replace("postgres@", "postgres:hunter2@")
        stack = make_local_stack(history=url)
        call(stack)
        held = stack.history
        assert held.count() == 1
        server.stop()
        call(stack)
        stack.flush()
        with pytest.raises(HistoryUnavailableError, match="cannot be used") as raised:
            stack.history.count()
        server.start()

        assert eventually(lambda: held.count() == 2)
        stack.close()
    assert "Records wait in memory" in caplog.text
    assert "hunter2" not in caplog.text + str(raised.value) + repr(stack.history)


def test_past_the_bound_drops_are_counted(tmp_path, make_local_stack, call, monkeypatch):
    monkeypatch.setattr(writer, "MAX_WAITING", 4)
    monkeypatch.setattr(writer, "_BATCH", 2)
    obstacle = tmp_path / "folder"
    obstacle.touch()
    stack = make_local_stack(history=f"sqlite:///{obstacle}/history.db")
    records = [call(stack) for _ in range(10)]
    stack.flush()
    obstacle.unlink()
    stack.flush()

    [notice] = stack.history.events("notice")
    assert [each.id for each in stack.history] == [each.id for each in records[:4]]
    assert (notice.name, notice.data) == ("history_dropped", {"records": 6})


def test_a_locked_file_delays_records_and_loses_none(tmp_path, make_local_stack, call, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.3)
    stack = make_local_stack(history=f"sqlite:///{tmp_path}/history.db")
    call(stack)
    stack.flush()
    other = sqlite3.connect(tmp_path / "history.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    call(stack)

    assert stack.history.count() == 1
    other.close()
    assert eventually(lambda: stack.history.count() == 2)


def test_closing_tries_a_database_that_has_just_failed(
    tmp_path, make_local_stack, call, monkeypatch
):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.3)
    stack = make_local_stack(history=f"sqlite:///{tmp_path}/history.db")
    call(stack)
    stack.flush()
    with closing(sqlite3.connect(tmp_path / "history.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        call(stack)
        stack.flush()
        other.execute("ROLLBACK")
        stack.close()

        assert other.execute("SELECT count(*) FROM resilience_calls").fetchall() == [(2,)]


def test_a_newer_database_is_left_alone(keeping, call, history_url):
    stack = keeping()
    call(stack)
    stack.close()
    raw = database.open_database(writer.resolve(history_url)[0])
    raw.run("UPDATE resilience_version SET version_num = '9999'")
    raw.close()

    with pytest.raises(HistoryUnavailableError, match="newer release"):
        stack.history.count()


@pytest.mark.parametrize(("option", "variable"), [(False, ""), (None, "false"), (None, "OFF")])
def test_history_can_be_turned_off(make_local_stack, call, monkeypatch, option, variable):
    monkeypatch.setenv("RESILIENCE_HISTORY", variable)
    stack = make_local_stack(history=option)
    call(stack)
    stack.flush()

    assert not os.listdir(os.environ["XDG_STATE_HOME"])  # noqa: PTH208
    with pytest.raises(HistoryUnavailableError, match="turned off"):
        _ = stack.history


@pytest.mark.parametrize("url", ["mysql://u:hunter2@db/x", "sqlite:///", "sqlite:///:memory:", 5])
def test_a_bad_url_is_refused_and_not_quoted(url):
    for build in (lambda: Stack(history=url), lambda: History(url=url)):
        with pytest.raises(ValueError, match="history must be") as raised:
            build()
        assert "hunter2" not in str(raised.value)


async def test_async_calls_and_queries(keeping, provider):
    stack = keeping(prices=PRICES | {"a": Price(input=1, output=1)})
    provider.script(Reply(), Reply(status=400))
    async with provider.async_openai() as sdk, context(tenant="acme"):
        await stack.wrap(sdk).chat.completions.create(model="a", messages=MESSAGES)
        with pytest.raises(openai.BadRequestError):
            await ask(stack.wrap(sdk))

    assert [each.status for each in await stack.history.alatest()] == ["error", "success"]
    assert (await stack.history.tenant("acme").afigures()).cost == Decimal("0.000015")
