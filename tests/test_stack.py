"""Building a stack, writing a layer, and what calls leave behind."""

import asyncio
import copy
import json
import pickle
import subprocess
import sys
from datetime import timedelta

import openai
import pytest

from resilience import (
    Breaker,
    Budget,
    Fallback,
    RateLimit,
    ResilienceError,
    Retry,
    Stack,
    Timeout,
    context,
    last_call,
)
from resilience.testing import Reply
from tests.calls import DIME, DIMES, MESSAGES, ask, dime


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Budget(daily=-7), "daily must be a finite number, zero or more"),
        (lambda: Budget(daily=float("nan")), "daily must be a finite number"),
        (lambda: Budget(daily=True), "daily must be a number"),
        (lambda: Budget(dialy=1), "Did you mean 'daily'"),
        (lambda: Budget(per="tenant"), "give a limit"),
        (lambda: Budget(daily=1, warn_at=80), "such as 0.8"),
        (lambda: Budget(daily=1, timezone="Berlin"), "Europe/Berlin"),
        (lambda: Budget(daily=1.5, unit="calls"), "whole number of calls"),
        (lambda: Budget(daily=1, per="a b"), "not a label name"),
        (lambda: Budget(daily=1, overrides={"plan": {"pro": {"dayly": 2}}}), "'pro'.*'daily'"),
        (lambda: RateLimit(rpm=-1), "rpm should be greater than or equal to 0"),
        (lambda: RateLimit(rpm=float("nan")), "rpm should be"),
        (lambda: RateLimit(rpm=True), "rpm should be"),
        (lambda: RateLimit(max_wait=1), "give one of rpm"),
        (lambda: Breaker(failure_rate=50), "failure_rate should be less than or equal to 1"),
        (lambda: Retry(attempts=0), "attempts should be greater than or equal to 1"),
        (lambda: Retry(on="500"), "exception classes"),
        (lambda: Timeout(total=float("nan")), "total should be"),
        (lambda: Fallback(), "needs a model"),
        (lambda: Fallback("a", wen=bool), "Did you mean 'when'"),
        (lambda: Stack(Budget(daily=1), Retry()), r"Stack\(Retry\(...\), Budget\(...\)\)"),
        (lambda: Stack(Retry), r"write Retry\(...\)"),
        (lambda: Stack([Retry()]), "an argument of its own"),
        (lambda: Stack(stor="memory://"), "Did you mean 'store'"),
        (lambda: Stack(store="mysql://me:secret@db"), "^(?!.*secret).*redis://"),
        (lambda: Stack(estimate=500), "must be a Usage"),
        (lambda: Stack().wrap(object()), "object"),
        (lambda: Stack()("gpt-4o"), r"@stack\(model="),
        (lambda: context(tenant=object()), "text, a number or an id"),
        (lambda: context(tenant="x" * 513), "the most is 512"),
        (lambda: context(model="a"), "built in"),
        (lambda: context(**{f"l{n}": n for n in range(33)}).__enter__(), "32 labels"),
    ],
)
def test_bad_input_says_how_to_put_it_right(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_options_are_frozen_and_take_timedeltas():
    timeout = Timeout(total=timedelta(minutes=2))
    assert timeout.total == 120
    with pytest.raises(ValueError, match="frozen"):
        timeout.total = 1


async def test_one_layer_serves_sync_and_async_calls_in_order(make_local_stack, provider, clock):
    seen = []

    def noting(name):
        async def layer(call, call_next):
            seen.append(name)
            await call.sleep(1)
            return await call_next(call.replace(request={**call.request, "user": name}))

        return layer

    stack = make_local_stack(noting("outer"), Retry(base=0), noting("inner"), clock=clock)
    provider.script(Reply(status=500))
    ask(stack.wrap(provider.openai()))
    await ask(stack.wrap(provider.async_openai()))
    assert seen == ["outer", "inner", "inner", "outer", "inner"]
    assert {request.body["user"] for request in provider.requests} == {"inner"}


async def test_a_layer_that_needs_a_loop_in_a_sync_call_is_explained(make_local_stack, provider):
    async def layer(call, call_next):
        await asyncio.sleep(0)

    with pytest.raises(RuntimeError, match=r"call\.sleep"):
        ask(make_local_stack(layer).wrap(provider.openai()))


def test_a_record_tells_the_whole_story_and_no_secret(make_stack, provider, clock):
    provider.always("a", Reply(status=503, error_message="CANARY in the error"))
    provider.always("b", dime(text="CANARY in the reply"))
    records, messages = [], [{"role": "user", "content": "CANARY in the prompt"}]
    before = copy.deepcopy(messages)
    layers = Fallback("b"), Retry(attempts=2), Budget(daily=1)
    stack = make_stack(*layers, sinks=[records.append], clock=clock, **DIMES)
    client = stack.wrap(provider.openai(api_key="CANARY"), agent="support")
    with context(tenant=7, metadata={"ticket": 1}):
        client.chat.completions.create(model="a", messages=messages)
    stack.flush()
    assert (records, messages) == ([last_call()], before)
    told = json.loads(json.dumps(last_call().to_dict()))
    assert told["labels"] == {"agent": "support", "tenant": "7"}
    assert (told["model"], told["chosen_model"], told["total_cost"]) == ("a", "b", "0.1")
    assert [each["http_status"] for each in told["attempts"]] == [503, 503, 200]
    assert [each.held for each in last_call().attempts] == [DIME] * 3
    assert "CANARY" not in f"{told} {last_call()!r} {stack!r}"


def test_the_innermost_label_wins_and_a_clients_are_defaults(make_local_stack, provider):
    stack = make_local_stack()
    client = stack.wrap(provider.openai(), agent="client", plan="free", tenant="client")
    with context(tenant="x", agent="block"):
        stack(agent="outer")(stack(agent="inner")(lambda: ask(client)))()
    assert last_call().labels == {"agent": "inner", "plan": "free", "tenant": "x"}


def test_the_providers_error_is_raised_with_every_attempt_noted(make_local_stack, provider, clock):
    provider.always(Reply(status=500))
    with pytest.raises(openai.InternalServerError) as failed:
        ask(make_local_stack(Retry(), clock=clock).wrap(provider.openai()))
    assert failed.value.__notes__[0].count("a: InternalServerError 500") == 3


@pytest.mark.parametrize(
    ("layer", "reply"),
    [
        (Budget(daily=0), Reply()),
        (RateLimit(rpm=0), Reply()),
        (Timeout(total=0.3), Reply(hang=True)),
        (Retry(), Reply(cut_after=2)),
    ],
)
def test_errors_can_be_pickled(make_local_stack, provider, layer, reply):
    provider.always(reply)
    with pytest.raises(ResilienceError) as raised:
        list(ask(make_local_stack(layer, **DIMES).wrap(provider.openai()), stream=True))
    copied = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(raised.value, type(copied))
    assert (str(copied), copied.record.id) == (str(raised.value), last_call().id)


async def test_each_task_has_its_own_last_call(make_local_stack, provider):
    client = make_local_stack().wrap(provider.async_openai())

    async def one(model):
        await client.chat.completions.create(model=model, messages=MESSAGES)
        await asyncio.sleep(0.01)
        return last_call().model

    assert await asyncio.gather(one("a"), one("b")) == ["a", "b"]


def test_importing_loads_no_sdk():
    heavy = "{'litellm', 'openai', 'anthropic', 'boto3', 'google.genai', 'sqlalchemy', 'typer'}"
    code = f"import sys, resilience; resilience.Stack(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
