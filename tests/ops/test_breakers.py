import subprocess
import sys
from datetime import UTC, datetime

import openai
import pytest

from resilience import Breaker, Retry
from resilience.testing import Reply

APP = """
import sys
from openai import OpenAI
from resilience import Breaker, Fallback, RateLimit, Stack, last_call

stack = Stack(Fallback("gpt-4o-mini"), Breaker(), RateLimit(rpm=100, max_wait=0), store=sys.argv[1])
client = stack.wrap(OpenAI())
for _ in sys.stdin:
    client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
    stack.flush()
    print(last_call().chosen_model, flush=True)
"""


def test_the_command_steers_an_app_in_another_process(run, store, provider):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", APP, store], **pipes) as app:

        def answering():
            print(file=app.stdin, flush=True)
            return app.stdout.readline().strip()

        assert answering() == "gpt-4o"
        opened = run("breakers", "open", "gpt-4o", "--reason", "bad answers")
        assert (opened.code, opened.err) == (0, "")
        assert answering() == "gpt-4o-mini"
        assert "by hand: bad answers" in run("breakers", "status", "gpt-4o").out
        assert "Closed gpt-4o" in run("breakers", "close", "gpt-4o").out
        assert answering() == "gpt-4o"
        assert run("limits", "set", "rpm", "2", "model=gpt-4o").code == 0
        assert answering() == "gpt-4o-mini"
        assert run("limits", "unset", "model=gpt-4o").code == 0
        assert answering() == "gpt-4o"
    assert provider.count("gpt-4o") == 3


def test_opening_an_unseen_model_works_and_warns_of_a_typo(run, make_stack, ask):
    ask(make_stack(Breaker()))
    result = run("breakers", "open", "gtp-4o", "--for", "10m")
    assert result.code == 0
    assert "No breaker has seen traffic to 'gtp-4o'" in result.err
    assert "Did you mean 'gpt-4o'?" in result.err
    (entry,) = run("breakers", "status", "gtp-4o", "--json").json
    left = datetime.fromisoformat(entry["until"]) - datetime.now(UTC)
    assert (entry["state"], round(left.total_seconds() / 60)) == ("open", 10)


def test_reset_asks_first(run, make_stack, ask, provider):
    stack = make_stack(Retry(attempts=1), Breaker(errors=1))
    provider.script(Reply(status=503))
    with pytest.raises(openai.InternalServerError):
        ask(stack)
    assert run("breakers", "reset", typed="n\n").code == 1
    unattended = run("breakers", "reset")
    assert (unattended.code, "--yes" in unattended.err) == (1, True)
    assert stack.breakers.status()[0].state == "open"
    assert run("breakers", "reset", typed="y\n").code == 0
    assert ask(stack).status == "success"


def test_a_bad_duration_opens_nothing(run):
    result = run("breakers", "open", "gpt-4o", "--for", "soon")
    assert (result.code, "not a duration" in result.err) == (2, True)
    assert run("breakers", "status", "--json").json == []
