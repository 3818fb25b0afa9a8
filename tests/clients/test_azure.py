"""Azure runs the deployment in the address, whatever model the request names."""

import copy
from decimal import Decimal

import openai
import pytest

from resilience import (
    Budget,
    BudgetExceededError,
    Fallback,
    Retry,
    Target,
    UnknownPriceError,
    last_call,
)
from resilience.clients.litellm_loader import load
from resilience.testing import Reply
from tests.clients.ways import MESSAGES, azure_client

PRICES = {"prod": "azure/gpt-4o"}
ASKED = {"model": "gpt-4o-mini", "messages": MESSAGES, "max_tokens": 10_000}


def at(provider, deployment):
    return azure_client(provider, False, azure_deployment=deployment)


def by_litellm(stack, **access):
    return stack.completion(**ASKED | {"model": "azure/gpt-4o-mini"}, **access)


WAYS = {
    "client": lambda s, p: s.wrap(at(p, "prod")).chat.completions.create(**ASKED),
    "base-url": lambda s, p: s.wrap(
        p.openai(base_url=f"{p.url}/openai/deployments/prod")
    ).chat.completions.create(**ASKED),
    "litellm-client": lambda s, p: by_litellm(s, client=at(p, "prod")),
    "litellm-address": lambda s, p: by_litellm(s, api_base=f"{p.url}/openai/deployments/prod"),
    "litellm-id": lambda s, p: by_litellm(s, deployment_id="prod"),
}
every_way = pytest.mark.parametrize("ask", WAYS.values(), ids=WAYS)


@every_way
def test_an_unpriced_deployment_is_refused(make_local_stack, provider, ask):
    with pytest.raises(UnknownPriceError, match=r"prices=\{'prod'"):
        ask(make_local_stack(Budget(daily=10)), provider)

    assert provider.count() == 0


@every_way
def test_the_hold_is_the_deployments(make_local_stack, provider, ask):
    with pytest.raises(BudgetExceededError):
        ask(make_local_stack(Budget(daily=0.05), prices=PRICES), provider)

    ask(make_local_stack(Budget(daily=0.2), prices=PRICES), provider)

    assert (provider.count("prod"), last_call().total_cost) == (1, Decimal("0.000075"))


@every_way
def test_with_no_price_of_its_own_the_reply_names_the_model(make_local_stack, provider, ask):
    provider.always(Reply(model="gpt-4o-2024-11-20"))

    ask(make_local_stack(), provider)

    assert (last_call().model, last_call().total_cost) == ("prod", Decimal("0.000075"))


@pytest.mark.parametrize("way", ["client", "litellm-id"])
@pytest.mark.parametrize("target", ["azure/gpt-4o-mini", "azure/spare"])
def test_a_fallback_names_another_deployment(make_local_stack, provider, way, target):
    provider.always("prod", Reply(status=500))

    WAYS[way](make_local_stack(Fallback(target), Retry(attempts=1)), provider)

    assert [each.model for each in provider.requests] == ["prod", target.removeprefix("azure/")]


@pytest.mark.parametrize("way", ["litellm-client", "litellm-address"])
def test_a_fallback_never_reaches_the_deployment_that_failed(make_local_stack, provider, way):
    provider.always("prod", Reply(status=500))
    spare = Target("azure/gpt-4o", client=at(provider, "spare"))

    WAYS[way](make_local_stack(Fallback("azure/gpt-4o", spare), Retry(attempts=1)), provider)

    assert [each.model for each in provider.requests] == ["prod", "spare"]
    assert "deployment" in last_call().attempts[1].error


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_targets_client_is_priced_by_its_deployment(make_local_stack, provider, sdk):
    provider.script(Reply(status=500))
    target = Target("gpt-4o-mini", client=at(provider, "prod"))
    stack = make_local_stack(Fallback(target), Retry(attempts=1), prices=PRICES)
    client = stack.wrap(getattr(provider, sdk)())

    (client.chat.completions if sdk == "openai" else client.messages).create(**ASKED)

    assert provider.count("prod") == 1
    assert (last_call().chosen_model, last_call().total_cost) == ("prod", Decimal("0.000075"))


def test_a_response_crosses_to_a_deployments_client(make_local_stack, provider):
    provider.script(Reply(status=500))
    stack = make_local_stack(
        Fallback(Target("gpt-4o", client=at(provider, "prod"))), Retry(attempts=1)
    )

    with stack.run("by litellm"):
        load().responses(model="anthropic/claude-haiku-4-5", input="Hi")

    assert ("deployments" in provider.requests[1].path, provider.count("gpt-4o")) == (False, 1)


def test_a_function_with_a_model_is_charged_once(make_local_stack, provider, clock):
    stack = make_local_stack(Retry(attempts=2), Budget(daily=10), prices=PRICES, clock=clock)
    client = at(provider, "prod")

    @stack
    def ask(model):
        return client.chat.completions.create(**ASKED | {"model": model}).choices[0].message.content

    provider.script(Reply(status=500), Reply(status=500))
    with pytest.raises(openai.InternalServerError):
        ask("gpt-4o-mini")
    ask("gpt-4o-mini")

    assert (provider.count(), stack.budgets.status()[0].spent) == (3, Decimal("0.000075"))


def test_the_request_is_sent_as_it_was_written(make_local_stack, provider):
    asked, bare = copy.deepcopy(ASKED), at(provider, "prod")
    for client in (bare, make_local_stack().wrap(bare)):
        client.chat.completions.create(**asked)
        client.responses.create(model="gpt-4o-mini", input="Hi")

    sent = [(each.path, each.body) for each in provider.requests]
    assert (sent[2:], last_call().model) == (sent[:2], "gpt-4o-mini")
