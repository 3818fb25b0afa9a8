"""What alerts say, what they never say, and that their commands work."""

import logging
import os
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import openai
import pytest

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Callback,
    Retry,
    Slack,
    Webhook,
    last_call,
)
from resilience.testing import Reply
from tests.telemetry.alerts.hook import PRICES, spend


def obey(alert, store):
    """Paste an alert's command into a shell."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "RESILIENCE_STORE": store}
    done = subprocess.run(
        ["bash", "-c", alert.command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_hard_limit_says_what_whose_how_much_when_and_what_to_do(make_local_stack, clock):
    seen = []
    budget = Budget(daily=1, per="tenant", warn_at=None)
    stack = make_local_stack(budget, prices=PRICES, alerts=[seen.append], clock=clock)
    spend(stack, 90, tenant="acme")
    for _ in range(3):
        with pytest.raises(BudgetExceededError):
            spend(stack, 20, tenant="acme")
    stack.flush()

    [alert] = seen
    assert alert.text == (
        "The daily budget for tenant='acme' has reached its hard limit: $0.90 of $1.00 spent.\n"
        "Calls that do not fit are refused. It resets at 2027-01-03 00:00:00 UTC. "
        "To raise the limit to $2.00:\n"
        "resilience budgets set daily 2 tenant=acme"
    )
    assert alert.details["spent"] == Decimal("0.9")
    assert alert.to_dict()["details"]["spent"] == "0.9"


@pytest.mark.parametrize(
    ("options", "tenant", "raised"),
    [
        ({"daily": 1, "per": "tenant"}, "o'neil & $HOME `x`", 2),
        ({"daily": 1, "per": "tenant", "only": {"plan": "free"}}, "two\nlines\u202e'é", 2),
        ({"total": 100, "unit": "tokens", "only": {"plan": "free"}}, "acme", 200),
    ],
)
def test_a_budgets_command_raises_that_limit(
    make_local_stack, embedded_store, options, tenant, raised
):
    seen = []
    settings = {"store": embedded_store, "namespace": "my shop", "prices": PRICES}
    stack = make_local_stack(Budget(**options), alerts=[seen.append], **settings)
    spend(stack, 85, tenant=tenant, plan="free")
    stack.flush()
    stack.budgets.status()

    [alert] = seen
    assert len(alert.text.splitlines()) == 3
    obey(alert, embedded_store)
    assert [entry.limit for entry in stack.budgets.status(**alert.scope)] == [raised]


def test_commands_close_a_breaker_and_show_a_call(make_local_stack, embedded_store, provider):
    seen = []
    watch = Callback(seen.append, cost_above=0)
    stack = make_local_stack(
        Retry(attempts=1), Breaker(errors=1), store=embedded_store, alerts=[watch]
    )
    create = stack.wrap(provider.openai()).responses.create
    provider.script(Reply(status=500))
    with pytest.raises(openai.InternalServerError):
        create(model="gpt-4o", input="hi")
    stack.flush()

    assert seen[0].summary.startswith("The breaker of 'gpt-4o' at ")
    obey(seen[0], embedded_store)
    create(model="gpt-4o", input="hi")
    stack.flush()

    assert [alert.kind for alert in seen] == ["breaker_opened", "breaker_closed", "expensive_call"]
    assert "gpt-4o" in obey(seen[1], embedded_store)
    assert last_call().id in obey(seen[2], embedded_store)


def test_only_calls_above_a_threshold_are_told(make_local_stack, clock):
    seen = []
    watch = Callback(seen.append, cost_above=0.5, duration_above=10)
    stack = make_local_stack(prices=PRICES, alerts=[watch], clock=clock)
    spend(stack, 50)
    spend(stack, 51, tenant="acme")
    for seconds in (10, 11):
        stack(model="m")(lambda seconds=seconds: clock.advance(seconds))()
    stack.flush()

    assert [alert.summary for alert in seen] == [
        "A call to 'm' for tenant='acme' cost $0.51, above $0.50.",
        "A call to 'm' took 11.00 s, above 10 s.",
    ]


def test_a_tenant_pings_nobody(make_local_stack, hook):
    stack = make_local_stack(Budget(daily=1, per="tenant"), prices=PRICES, alerts=[Slack(hook.url)])
    spend(stack, 85, tenant="<!channel> &lt;")
    stack.flush()

    [post] = hook.posts
    assert "tenant='&lt;!channel&gt; &amp;lt;'" in post.json["text"]
    assert b"<" not in post.body
    assert post.json["mrkdwn"] is False


def test_no_alert_or_log_has_a_key_prompt_or_reply(make_stack, provider, hook, clock, caplog):
    caplog.set_level(logging.DEBUG, logger="resilience")
    stack = make_stack(
        Retry(attempts=1),
        Breaker(errors=1),
        Budget(daily=5, unit="calls"),
        Budget(daily=1, unit="calls", enforcement="soft"),
        alerts=[Webhook(hook.url, cost_above=0, duration_above=1, secret="canary")],
        clock=clock,
    )
    url = provider.openai_url.replace("//", "//user:canary@")
    options = {"default_query": {"key": "canary"}, "default_headers": {"X-Key": "canary"}}
    client = stack.wrap(openai.OpenAI(api_key="sk-canary", base_url=url, **options))
    records = []

    def ask(reply):
        provider.script(lambda _: (clock.advance(2), reply)[1])
        with suppress(openai.APIError, BudgetExceededError):
            client.responses.create(model="gpt-4o", input="my canary")
        records.append(last_call().to_dict())
        stack.flush()
        clock.advance(1000)

    ask(Reply(status=500, error_message="canary"))
    ask(Reply(text="your canary"))
    ask(Reply(status=401, error_message="Incorrect API key: sk-canary"))
    for _ in range(6):
        ask(Reply(text="your canary"))

    told = {each["kind"] for post in hook.posts for each in post.json["alerts"] or [post.json]}
    assert told == {
        *("budget_warning", "budget_soft_limit", "budget_hard_limit", "breaker_opened"),
        *("breaker_closed", "provider_failure", "expensive_call", "slow_call"),
    }
    assert "canary" not in f"{hook.posts} {records} {caplog.text}"
