"""The clients here keep their real addresses, and the suite fails a test that leaves loopback."""

from decimal import Decimal

import anthropic
import boto3
import openai
import pytest
import requests
from google import genai

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Fallback,
    Retry,
    Slack,
    Target,
    context,
    last_call,
    report_usage,
)
from resilience.testing import Reply, isolate

HELLO = "Hello from the fake provider."
ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}
CLAUDE = "claude-sonnet-4-6"


def chat(client, model="gpt-4o"):
    return client.chat.completions.create(model=model, **ASK).choices[0].message.content


def test_clients_that_were_wrapped_earlier_reach_the_fake_provider(make_local_stack, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    stack = make_local_stack(Budget(daily=1))
    gpt = stack.wrap(openai.OpenAI(api_key="k"))
    claude = stack.wrap(anthropic.Anthropic(api_key="k"))
    gemini = stack.wrap(genai.Client(api_key="k"))
    keys = {"aws_access_key_id": "k", "aws_secret_access_key": "k"}
    bedrock = stack.wrap(boto3.client("bedrock-runtime", "us-east-1", **keys))
    with isolate(stack) as test:
        assert chat(gpt) == HELLO
        assert (last_call().attempts[0].provider, last_call().total_cost) == (
            "openai",
            Decimal("0.000075"),
        )
        assert claude.messages.create(model=CLAUDE, **ASK).content[0].text == HELLO
        assert gemini.models.generate_content(model="gemini-2.5-flash", contents="Hi").text == HELLO
        turns = [{"role": "user", "content": [{"text": "Hi"}]}]
        bedrock.converse(modelId="amazon.nova-lite-v1:0", messages=turns)
        gpt.models.list()
        assert (test.provider.count(), len(test.calls)) == (5, 4)


async def test_async_clients_litellm_and_every_target(make_local_stack):
    spare = Target("gpt-4o-mini", client=openai.AsyncOpenAI(api_key="k2"))
    chain = Fallback(spare, "groq/llama-3.3-70b-versatile", f"anthropic/{CLAUDE}")
    stack = make_local_stack(chain, Retry(attempts=1))
    client = stack.wrap(openai.AsyncOpenAI(api_key="k"))
    gemini = stack.wrap(genai.Client(api_key="k"))
    with isolate(stack) as test:
        await gemini.aio.models.generate_content(model="gemini-2.5-flash", contents="Hi")
        await stack.acompletion(model="gemini/gemini-2.5-flash", **ASK)
        assert list(stack.completion(model=f"anthropic/{CLAUDE}", stream=True, **ASK))
        test.provider.reset()
        test.provider.always(Reply(status=503))
        test.provider.always(CLAUDE, Reply())
        reply = await client.chat.completions.create(model="gpt-4o", **ASK)
        assert (reply.choices[0].message.content, test.provider.count()) == (HELLO, 4)


def test_a_functions_own_requests_go_there_and_others_do_not(make_local_stack, provider):
    stack = make_local_stack(Budget(daily=1))

    @stack
    def raw(model="gpt-4o"):
        requests.get(f"{provider.url}/v1/chat/completions")
        reply = requests.post(
            "https://llm.example/v1/chat/completions", json={"model": model, **ASK}
        )
        report_usage(reply.json())

    with isolate(stack) as test:
        raw()
        assert (test.provider.count(), provider.count()) == (1, 1)
        assert stack.budgets.status()[0].spent == Decimal("0.000075")


def test_seeded_spend_alerts_and_the_clock(make_local_stack, provider):
    slack = Slack(f"{provider.url}/hook", events=["budget_hard_limit"])
    stack = make_local_stack(
        Budget(daily=5, total=50, per="tenant"), Budget(daily=9), alerts=[slack]
    )
    client = stack.wrap(openai.OpenAI(api_key="k"))
    with isolate(stack) as test, context(tenant="acme"):
        test.spend(5, tenant="acme")
        assert [each.spent for each in stack.budgets.status()] == [5, 5, 5]
        with pytest.raises(BudgetExceededError):
            chat(client)
        assert [(a.kind, a.scope) for a in test.alerts] == [
            ("budget_hard_limit", {"tenant": "acme"})
        ]
        test.clock.advance(86400)
        assert chat(client) == HELLO
        with pytest.raises(ValueError, match="No tokens budget"):
            test.spend(5, unit="tokens")
    assert provider.count() == 0


@pytest.mark.parametrize("where", ["memory", "shared"])
def test_the_real_stack_is_untouched_and_comes_back(make_stack, store, provider, where):
    records = []
    options = {"store": "memory://" if where == "memory" else store, "sinks": [records.append]}
    stack = make_stack(Retry(attempts=1), Breaker(errors=1), Budget(daily=1), **options)
    client = stack.wrap(provider.openai())
    chat(client)
    for _ in range(2):
        with pytest.raises(openai.InternalServerError), isolate(stack) as test:  # noqa: PT012
            assert stack.budgets.status()[0].spent == 0
            assert stack.history.latest() == []
            test.provider.script(Reply(), Reply(status=503))
            chat(client)
            chat(client)
    chat(client)
    stack.flush()
    assert (provider.count(), len(records)) == (2, 2)
    assert len(stack.history.latest()) == 2
    assert stack.budgets.status()[0].spent == Decimal("0.00015")
