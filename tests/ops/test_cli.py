import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from resilience import Breaker, Budget, Fallback, Price, RateLimit, Webhook
from resilience.ops.cli import COMMANDS
from resilience.testing import Reply
from tests.command import resilience
from tests.servers import RedisServer, free_port

COMMAND = [sys.executable, "-m", "resilience.ops"]
READS = ["status", "breakers status", "budgets status", "budgets top", "limits status", "audit"]


@pytest.fixture
def app(make_stack, ask):
    ask(make_stack(Breaker(), RateLimit(rpm=500), Budget(daily=100)))


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "resilience.toml").write_text(text)
        return tmp_path / "resilience.toml"

    return write


def test_help_lists_every_command_and_a_typo_gets_a_suggestion():
    listed = resilience("--help").out
    assert all(f"\n  {name} " in listed for name in COMMANDS)
    typo = resilience("budget", "status")
    assert (typo.code, "Did you mean 'budgets'?" in typo.err) == (2, True)


def test_a_report_loads_no_heavy_library(embedded_store):
    command = [
        sys.executable,
        "-X",
        "importtime",
        *COMMAND[1:],
        "--store",
        embedded_store,
        "status",
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.split("|")[-1].strip() for line in lines}
    assert "typer" in loaded
    assert not loaded & {"litellm", "openai", "sqlalchemy", "starlette", "genai_prices", "yaml"}
    assert "rich" not in loaded


@pytest.mark.parametrize("words", READS)
def test_a_mistyped_path_is_named_and_not_created(tmp_path, words):
    result = resilience("--store", f"sqlite:///{tmp_path}/typo/store.db", *words.split())
    assert result.code == 0
    assert f"namespace 'default' of sqlite:///{tmp_path}/typo/store.db" in result.err
    assert "does not exist" in result.err
    assert not (tmp_path / "typo").exists()


def test_an_unreachable_store_is_one_line_without_its_password():
    result = resilience("--store", f"redis://:hunter2@127.0.0.1:{free_port()}", "status")
    assert (result.code, len(result.err.splitlines())) == (3, 1)
    assert "hunter2" not in result.err


def test_status_shows_all_at_a_glance(run, app):
    page = run("status").out
    assert all(words in page for words in ("closed", "$100.00", "500"))
    seen = run("status", "--json").json
    assert (seen["breakers"][0]["model"], seen["budgets"][0]["limit"]) == ("gpt-4o", "100")
    assert "namespace 'prod'" in run("--namespace", "prod", "status").err
    assert "namespace 'prod'" in run("budgets", "status", "--namespace=prod").err


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and so would the programs that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_watch_outlasts_an_outage_and_ends_on_ctrl_c(interruptible):
    with RedisServer() as server:
        command = [*COMMAND, "--store", server.url, "status", "-w", "--interval", "0.1", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            try:
                frames = map(json.loads, watch.stdout)
                assert next(frames)["breakers"] == []
                server.kill()
                assert any("error" in frame for frame in frames)
                server.start()
                assert any("error" not in frame for frame in frames)
            finally:
                watch.send_signal(signal.SIGINT)
                watch.stdout.read()  # Closing it now could break the pipe before the signal acts.
    assert watch.returncode == 0


def test_an_option_wins_over_the_file_and_the_file_over_the_environment(config, monkeypatch):
    monkeypatch.setenv("RESILIENCE_NAMESPACE", "environment")
    assert resilience("status", "--json").json["namespace"] == "environment"
    path = config('namespace = "file"\n[budget]\ndaily = 7\n[[alerts]]\nslack = "${NOT_SET}"')
    monkeypatch.setenv("RESILIENCE_CONFIG", str(path))
    seen = resilience("status", "--json").json
    assert (seen["namespace"], seen["budgets"][0]["limit"]) == ("file", "7")
    assert resilience("--namespace", "option", "status", "--json").json["namespace"] == "option"


def test_prices_follow_the_config(config):
    listed = resilience("prices", "show", "gpt-4o")
    assert ("$2.50" in listed.out, "genai-prices" in listed.out) == (True, True)
    path = config("[prices]\ngpt-4o = { input = 1, output = 2 }")
    own = resilience("--config", path, "prices", "show", "gpt-4o", "--json").json
    assert own["rates"] == {"standard": {"input": "1", "output": "2"}}
    assert resilience("prices", "show", "no-such-model").code == 1


def test_alerts_test_reports_each_destination(config, provider):
    provider.always(
        lambda request: Reply(body="ok") if "good" in request.path else Reply(status=403)
    )
    good = f'[[alerts]]\nslack = "{provider.url}/good/canary"\n'
    assert resilience("--config", config(good), "alerts", "test").code == 0
    both = config(f'{good}[[alerts]]\nwebhook = "{provider.url}/bad/canary"')
    result = resilience("--config", both, "alerts", "test")
    assert (result.code, result.out.count("not delivered"), provider.count()) == (1, 1, 3)
    assert "canary" not in result.out + result.err
    assert resilience("alerts", "test").code == 2


def test_the_exporter_serves_the_store_and_stops_when_told(store, app):
    command = [*COMMAND, "--store", store, "exporter", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as exporter:
        try:
            with urllib.request.urlopen(exporter.stdout.readline().split()[-1]) as response:
                lines = response.read().decode().splitlines()
        finally:
            exporter.terminate()
    assert [line[-5:] for line in lines if line.startswith("resilience_budget_limit")] == ["100.0"]
    assert exporter.returncode == 0


def checks(result):
    return {each["name"]: each["result"] for each in json.loads(result.out)}


def test_doctor_reads_redis_settings():
    with RedisServer("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru") as server:
        result = resilience("--store", server.url, "doctor", "--json")
        assert result.code == 1
        assert checks(result).items() >= {("eviction", "failed"), ("persistence", "warning")}
        with server.client() as client:
            client.config_set("maxmemory-policy", "noeviction")
            client.config_set("appendonly", "yes")
        result = resilience("--store", server.url, "doctor", "--json")
        assert result.code == 0
        assert checks(result).items() >= {("eviction", "ok"), ("persistence", "ok")}
    assert checks(resilience("--store", server.url, "doctor", "--json")) == {"store": "failed"}


def test_doctor_checks_the_config_and_prices(run, app, config):
    assert checks(run("doctor", "--json"))["price"] == "ok"
    unpriced = run("--config", config('fallback = "my-model"'), "doctor")
    assert (unpriced.code, "my-model has no known price" in unpriced.out) == (1, True)
    broken = run("--config", config("[budget]\ndialy = 1"), "doctor")
    assert (broken.code, "Did you mean 'daily'?" in broken.out) == (1, True)


def test_doctor_publishes_none_of_the_files_limits(run, app, config):
    assert run("--config", config("[budget]\ndaily = 1"), "doctor").code == 0
    assert run("budgets", "status", "--json").json[0]["limit"] == "100"


async def test_python_checks_what_the_command_does(run, make_stack):
    seen = []
    stack = make_stack(
        Fallback("mine"),
        RateLimit(rpm=500),
        prices={"mine": Price(input=1, output=2)},
        alerts=[seen.append, Webhook(f"http://127.0.0.1:{free_port()}")],
    )
    assert [each.delivered for each in await stack.atest_alerts()] == [True, False]
    assert [alert.kind for alert in seen] == ["test"]
    assert (await stack.aprice("mine")).rates == {"standard": {"input": 1, "output": 2}}
    assert stack.price("no-such-model") is None

    await stack.limits.astatus()  # It publishes the limits of a worker that has had no traffic.
    assert run("limits", "status", "--json").json[0]["limit"] == 500
    found = await stack.adoctor("no-such-model")
    assert [each.result for each in found if each.name == "price"] == ["failed", "ok"]
    assert (found[0].name, found[0].result) == ("store", "ok")


def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path):
    elsewhere = f"sqlite:///{tmp_path}/real.db"
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    environment |= {"RESILIENCE_STORE": elsewhere, "RESILIENCE_HISTORY": elsewhere, "COLUMNS": "80"}
    done = subprocess.run(
        [*COMMAND, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    story = " ".join(done.stdout.split())
    assert "3 of 3 calls were answered. gpt-4o got 5 requests. Its breaker is open." in story
    assert "gpt-4o got 1 request, the probe. Its breaker is closed." in story
    billed = story.partition("own count comes to $")[2].split()[0]
    assert 0.24 < float(billed) <= 0.25
    assert f"tenant=globex $0.25 ${billed}" in story
    assert "resilience_retries_total gpt-4o 3" in story
    assert list(Path(tmp_path).iterdir()) == []
