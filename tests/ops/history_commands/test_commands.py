"""`calls`, `trace` and `report`."""

import csv
import io
import json
import os
import pty
import stat
import subprocess
import sys
from datetime import UTC, datetime

import openai
import pytest

from resilience import Retry
from resilience.testing import Reply
from tests.calls import dime
from tests.command import resilience


@pytest.fixture
def run(history_url):
    return lambda *args, **options: resilience("--history", history_url, *args, **options)


@pytest.fixture
def ids(keeping, call, provider):
    """A retried call in a run, a stream, and a failure."""
    provider.always(dime())
    provider.script(Reply(status=503), dime(), dime(), Reply(status=400))
    with keeping(Retry(base=0.001), prompts=True, replies=True) as stack:
        with stack.run("nightly"):
            first = call(stack, tenant="acme", agent="support", version=1)
        second = call(stack, "b", {"stream": True}, tenant="=1+1", agent="support", version=2)
        with pytest.raises(openai.BadRequestError) as failed:
            call(stack, tenant="\x1b[31m[red]")
    return [first.id, second.id, failed.value.record.id]


def test_list_filters_and_pages(run, ids):
    def listed(*options):
        return [each["id"] for each in run("calls", "list", "--json", *options).json]

    assert listed() == ids[::-1]
    assert listed("--limit", 1, "--before", ids[2]) == [ids[1]]
    assert listed("--status", "error,timeout", "--period", "7d") == [ids[2]]
    assert listed("--tenant", "acme", "--min-cost", "$0.10", "--min-tokens", 1000) == [ids[0]]
    assert listed("--streaming", "yes", "--since", "2020-01-01T10:00") == [ids[1]]
    assert listed("--until", "2020-01-01") == listed("--min-duration", "1h") == []
    table = run("calls", "list").out
    assert "2 attempts" in table
    assert r"\x1b[31m[red]" in table
    assert "No calls match" in run("calls", "list", "--agent", "nobody").err


def test_show_and_trace(run, ids):
    shown, tree = run("calls", "show", ids[0]).out, run("trace", ids[0]).out

    for text in ("InternalServerError 503", "$0.10", '"content": "Hello"', "fake provider"):
        assert text in shown
    assert run("calls", "show", ids[1], "--json").json["reply"] == "Hello from the fake provider."
    steps = [line[: line.index("  ", 8)] for line in tree.splitlines()[1:]]
    assert steps == ["run nightly", "  call a", "    attempt a", "    attempt a"]
    assert run("trace", ids[0], "--json").json["cost"] == "0.1"
    assert (run("calls", "show", "x").code, run("trace", "x").code) == (1, 1)


def test_export(run, ids, tmp_path):
    lines = run("calls", "export").out.splitlines()
    result = run("calls", "export", "-o", tmp_path / "calls.csv", "--content")

    assert [json.loads(line)["total_cost"] for line in lines] == ["0.1", "0.1", "0"]
    assert "Hello" not in "".join(lines)
    rows = list(csv.DictReader(io.StringIO((tmp_path / "calls.csv").read_text())))
    assert [(row["id"], row["total_cost"]) for row in rows] == [
        *zip(ids, ["0.1", "0.1", "0"], strict=True)
    ]
    assert (rows[1]["tenant"], rows[1]["reply"]) == ("'=1+1", "Hello from the fake provider.")
    assert stat.S_IMODE((tmp_path / "calls.csv").stat().st_mode) == 0o600
    assert "Wrote 3 calls" in result.err


def test_an_export_shows_its_progress_on_a_terminal(make_local_stack, call):
    with make_local_stack() as stack:
        record = call(stack)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "resilience.ops", "calls", "export"]

    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )

    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        assert b"Exporting" in terminal.read(65536)
    assert json.loads(done.stdout)["id"] == record.id


def test_replay(run, ids, provider, tmp_path):
    replayed = run("calls", "replay", ids[0], "--model", "gpt-4o", "--json").json

    assert (replayed["chosen_model"], replayed["labels"]["replay_of"]) == ("gpt-4o", ids[0])
    assert run("calls", "show", ids[0], "--json").json["replays"] == [replayed["id"]]
    assert "never stored" in run("calls", "replay", replayed["id"]).err
    unlimited = run("calls", "replay", ids[0])
    assert "Hello from the fake provider." in unlimited.out
    assert "No budget limits or counts this paid call" in unlimited.err

    (tmp_path / "tight.toml").write_text("[budget]\ndaily = 0\n")
    sent = provider.count()
    refused = run(
        "--config", tmp_path / "tight.toml", "calls", "replay", ids[0], "--model", "gpt-4o"
    )
    assert (refused.code, provider.count()) == (1, sent)
    assert "BudgetExceededError" in refused.err
    assert "No budget" not in refused.err


def test_times_can_be_given_by_how_long_ago(run, ids):
    def count(*options):
        return len(run("calls", "list", "--json", *options).json)

    assert count("--since", "2h") == count("--since", "yesterday", "--until", "today") == 3
    assert count("--until", "30d") == 0
    assert run("calls", "purge", "--until", "30", "--yes").code == 2
    days = [run("report", "daily", day, "--json").json for day in ("yesterday", "today")]
    assert days[0]["summary"]["end"] == days[1]["summary"]["start"]


def test_a_version_without_calls_is_not_passed_off_as_a_saving(run, ids):
    assert "No calls match version '3'" in run("report", "compare", "support", 1, 3).err
    assert not run("report", "compare", "support", 1, 2).err


def test_an_export_to_a_terminal_spells_out_control_characters(history_url, ids):
    screen, terminal = pty.openpty()
    words = ["--history", history_url, "calls", "export", "--format", "csv", "--status", "error"]
    subprocess.run([sys.executable, "-m", "resilience.ops", *words], stdout=terminal, check=True)
    shown = os.read(screen, 100_000)
    os.close(screen), os.close(terminal)

    assert rb"\x1b[31m[red]" in shown
    assert b"\x1b" not in shown


def test_purge_asks_first(run, ids):
    assert run("calls", "purge", typed="n\n").code == 1
    assert run("calls", "purge", "--tenant", "", "--yes").code == 2
    assert "details of 1 calls" in run("calls", "purge", "--details", "--model", "b", "-y").out
    assert run("calls", "purge", "--tenant", "acme", typed="y\n").code == 0

    left = run("calls", "list", "--json").json
    assert [(each["id"], each["details"]) for each in left] == [
        (ids[2], "stored"),
        (ids[1], "purged"),
    ]


def test_reports(run, ids):
    def report(*words):
        assert run("report", *words).out.strip()
        return run("report", *words, "--json").json

    assert report("summary", "--period", "30")["figures"]["cost"] == "0.2"
    assert report("cost", "--by", "tenant", "--period", "7d")["acme"]["cost"] == "0.1"
    assert report("agent", "support")["versions"].keys() == {"1", "2"}
    assert report("compare", "support", 1, 2)["change"]["retry_rate"] == -1
    assert sum(each["calls"] for each in report("trend", "--every", "hour")) == 3
    assert report("streaming")["time_to_first_token"]["calls"] == 1
    started = datetime.fromisoformat(run("calls", "show", ids[1], "--json").json["started_at"])
    assert report("daily", started.astimezone(UTC).date())["models"]["b"]["calls"] == 1


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (("calls", "list", "--period", "fortnight"), 2, "is not a period"),
        (("calls", "list", "--since", "soon"), 2, "is not a date"),
        (("calls", "list", "--min-tokens", "many"), 2, "whole number"),
        (("--history", "off", "calls", "list"), 3, "turned off"),
        (("--history", "redis://u:hunter2@x", "trace", "x"), 2, "history must be"),
        (("--history", "postgresql://u:hunter2%zz@127.0.0.1/x", "trace", "x"), 3, "not valid"),
    ],
)
def test_mistakes_get_one_line(words, code, message):
    result = resilience(*words)

    assert (result.code, result.err.count("\n")) == (code, 1)
    assert message in result.err
    assert "hunter2" not in result.err


def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    (tmp_path / "notes").write_text("These are notes. " * 100)

    result = resilience("--history", f"sqlite:///{tmp_path}/notes", "calls", "list")

    assert (result.code, "not a database" in result.err) == (3, True)
    assert (tmp_path / "notes").read_text() == "These are notes. " * 100
