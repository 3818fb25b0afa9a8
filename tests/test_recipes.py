"""Runs the programs in docs/recipes.md, as they stand there."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
from decimal import Decimal

import httpx
import pytest

from resilience import Stack
from resilience.testing import Reply
from tests.servers import free_port, is_listening, wait_until
from tests.test_docs import ROOT, fences


def write_recipe(name, folder, store):
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    (code,) = [each.content for each in fences(page) if f'title="{name}"' in each.info]
    (folder / name).write_text(code.replace("redis://localhost:6379", store))
    return folder / name


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen([sys.executable, *command], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Chat:
    def __init__(self, provider, browser, operator, server):
        self.provider, self.browser, self.server = provider, browser, server
        self.budgets, self.history = operator.budgets, operator.history

    def send(self, tenant, stream=False):
        key = {"Authorization": f"Bearer key-of-{tenant}"}
        request = self.browser.build_request("POST", "/chat", json={"message": "Hi"}, headers=key)
        return self.browser.send(request, stream=stream)

    def ledger(self, tenant):
        def settled():
            return [each for each in self.budgets.status(tenant=tenant) if not each.held]

        return wait_until(settled)[0]


@pytest.fixture
def chat(tmp_path, redis_store, provider):
    write_recipe("chat.py", tmp_path, redis_store)
    port = free_port()
    with (
        running(["-m", "uvicorn", "chat:app", "--port", str(port)], cwd=tmp_path) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as browser,
        Stack(store=redis_store) as operator,
    ):
        wait_until(lambda: is_listening(port), 60, "uvicorn")
        yield Chat(provider, browser, operator, server)


def test_chat_streams_and_charges_the_tenant(chat):
    response = chat.send("globex")
    assert response.text.startswith('data: "Hello')
    assert response.text.endswith("event: done\ndata: {}\n\n")
    ledger = chat.ledger("globex")
    assert (ledger.spent, ledger.limit) == (Decimal("0.000075"), 50)
    assert chat.send("nobody").status_code == 401


def test_chat_answers_429_by_plan(chat):
    assert {chat.send("acme").status_code for _ in range(10)} == {200}
    refused = chat.send("acme")
    assert (refused.status_code, 0 < int(refused.headers["Retry-After"]) <= 60) == (429, True)
    assert {chat.send("globex").status_code for _ in range(11)} == {200}


def test_chat_answers_402_only_for_the_tenants_own_budget(chat):
    chat.budgets.set("monthly", 0, tenant="acme")
    refused = chat.send("acme")
    assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (402, True)
    assert ("$" in refused.text, chat.provider.count()) == (False, 0)
    chat.budgets.set("daily", 0)
    assert chat.send("globex").status_code == 503


def test_chat_marks_a_cut_stream_and_stops_an_abandoned_one(chat):
    chat.provider.script(Reply(chunks=9, cut_after=3), Reply(chunks=900, chunk_delay=0.1))
    assert chat.send("globex").text.endswith("event: error\ndata: {}\n\n")
    before = chat.ledger("globex").spent
    response = chat.send("globex", stream=True)
    next(response.iter_lines())
    response.close()
    chat.provider.wait_until_idle()
    assert chat.ledger("globex").spent > before > 0


def test_chat_stores_its_last_calls_when_it_is_terminated(chat):
    assert {chat.send("globex").status_code for _ in range(3)} == {200}
    chat.server.terminate()
    chat.server.wait(60)
    assert chat.history.count() == 3


@pytest.fixture
def batch(tmp_path, redis_store, provider):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text("word " * 4000)
    provider.always(Reply(input_tokens=5000, output_tokens=250))  # $0.015
    return write_recipe("batch.py", tmp_path, redis_store)


def test_the_batch_stops_at_its_cap_and_can_carry_on(batch, provider):
    for cap in ("0.15", "0.30"):
        command = [sys.executable, batch, "job-1", cap, batch.parent]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        summaries = len(list(batch.parent.glob("*.summary")))
        assert f"over the cap: {40 - summaries}\n" in done.stdout
        assert summaries == provider.count()
        # What is left is less than one more hold.
        assert Decimal(cap) - Decimal("0.06") < summaries * Decimal("0.015") <= Decimal(cap)


def test_the_batch_leaves_room_for_interactive_calls(batch, provider):
    module = runpy.run_path(str(batch))
    with module["stack"] as stack, running([batch, "job-2", "10", batch.parent]):
        provider.wait_for_requests(22, timeout=60)
        messages = [{"role": "user", "content": "word " * 4000}]
        for _ in range(10):
            module["interactive"].chat.completions.create(model="gpt-4o", messages=messages)
        (tpm,) = [each for each in stack.limits.status(model="gpt-4o") if each.name == "tpm"]
        assert 160_000 < tpm.used <= 200_000
        assert provider.count() <= 10 + 120_000 // 5250 + 1
