import asyncio
import pickle
from datetime import timedelta

import pytest
from pydantic import BaseModel

from resilience import (
    Breaker,
    Budget,
    Cache,
    CircuitOpenError,
    DeadlineExceededError,
    Fallback,
    Retry,
    StreamInterruptedError,
    context,
)
from resilience.agents import Agent, InputError, OutputError
from resilience.testing import FakeProvider, Reply


class Verdict(BaseModel):
    label: str
    score: float


GOOD = '{"label": "bug", "score": 0.5}'


@pytest.fixture
def declare(make_local_stack, provider, clock):
    """`declare(*layers, **attributes)`: an agent on a stack of those layers."""

    def make(*layers, defaults=None, **attributes):
        class Base(Agent):
            stack = make_local_stack(*layers, clock=clock, agent_defaults=defaults)
            user_prompt = 'Sort {text} into {limit}, as {"a": 1} or {{text}}'
            text: str
            limit: int = 3

        usual = {} if defaults else {"model": "gpt-4o"}
        return type("Sorter", (Base,), usual | attributes)

    return make


@pytest.fixture(params=["call", "acall"])
def call(request):
    if request.param == "call":
        return lambda agent, *args, **given: agent.call(*args, **given)
    return lambda agent, *args, **given: asyncio.run(agent.acall(*args, **given))


def test_a_call_sends_the_prompts_and_gives_content_and_record(declare, provider, call):
    agent = declare(
        schema=Verdict,
        temperature=0,
        version=2,
        system_prompt=lambda self: f"At most {self.limit}.",
        metadata=lambda self: {"length": len(self.text)},
    )
    provider.script(Reply(text=GOOD))

    result = call(agent, text="{limit}")

    body = provider.requests[0].body
    assert [message["content"] for message in body["messages"]] == [
        "At most 3.",
        'Sort {limit} into 3, as {"a": 1} or {text}',
    ]
    assert (body["temperature"], body["response_format"]["json_schema"]["name"]) == (0, "Verdict")
    assert (result.content, result["label"]) == (Verdict(label="bug", score=0.5), "bug")
    assert (result.chosen_model, result.input_tokens, len(result.attempts)) == ("gpt-4o", 10, 1)
    assert (result.labels, result.metadata) == ({"agent": "Sorter", "version": "2"}, {"length": 7})
    assert result.to_dict()["content"] == {"label": "bug", "score": 0.5}
    assert pickle.loads(pickle.dumps(result)).total_cost == result.total_cost > 0


def test_settings_come_from_the_class_its_bases_and_then_the_stack(declare, provider):
    defaults = {"model": "gpt-4o-mini", "temperature": 1, "max_tokens": 9, "params": {"seed": 1}}
    parent = declare(defaults=defaults, temperature=0.5)

    class Child(parent):
        params = {"top_p": 0.5}
        tone: str = "dry"

        def process_response(self, content):
            return self.tone, content.upper()

    assert Child.call("x").content == ("dry", "HELLO FROM THE FAKE PROVIDER.")
    sent = provider.requests[0].body
    names = ("model", "temperature", "max_tokens", "seed", "top_p")
    assert [sent[name] for name in names] == ["gpt-4o-mini", 0.5, 9, 1, 0.5]


def test_an_instance_is_called_with_its_parameters(declare, provider, call):
    call(declare()(text="this", limit=7), skip_cache=True)
    assert provider.requests[0].body["messages"][0]["content"].startswith("Sort this into 7")


def test_with_no_stack_the_config_file_gives_one(provider, tmp_path, monkeypatch):
    config = tmp_path / "resilience.toml"
    config.write_text('store = "memory://"\n[agents]\nmodel = "gpt-4o-mini"\ncache = 60\n')
    monkeypatch.setenv("RESILIENCE_CONFIG", str(config))

    class Greeter(Agent):
        user_prompt = "Hi"

    assert (Greeter.call().model, Greeter.call().cache_hit) == ("gpt-4o-mini", True)


def test_its_own_retries_and_fallbacks_replace_the_stacks_inside_a_run_too(declare, provider, call):
    layers = (Fallback("gpt-4.1"), Retry(attempts=5))
    agent = declare(*layers, retries=1, fallback_models=["gpt-4o-mini"])
    provider.always("gpt-4o", Reply(status=500))

    with agent.stack.run("job"):
        result = call(agent, "x")

    assert [each.model for each in provider.requests] == ["gpt-4o", "gpt-4o", "gpt-4o-mini"]
    assert result.used_fallback


@pytest.mark.parametrize(("setting", "limit"), [("timeout", "attempt"), ("total_timeout", "total")])
def test_timeouts(declare, provider, setting, limit):
    provider.always(Reply(hang=True))
    with pytest.raises(DeadlineExceededError) as raised:
        declare(retries=0, **{setting: timedelta(seconds=0.2)}).call("x")
    assert raised.value.limit == limit


def test_its_own_breaker(declare, provider):
    agent = declare(Breaker(errors=50), retries=0, breaker={"errors": 1})
    provider.script(Reply(status=500))
    with pytest.raises(Exception, match="InternalServerError"):
        agent.call("x")
    with pytest.raises(CircuitOpenError):
        agent.call("x")


def test_the_cache_its_key_and_skipping_it(declare, provider, call):
    agent = declare(cache=True, cache_key=lambda self: self.text.lower())
    hits = [call(agent, text).cache_hit for text in ("a", "A", "b")]
    hits.append(call(agent, "a", skip_cache=True).cache_hit)
    with context(tenant="other"):
        hits.append(call(agent, "a").cache_hit)
    agent.version = 2
    hits.append(call(agent, "a").cache_hit)

    assert hits == [False, True, False, False, False, False]
    uncached = declare(Cache(), cache=False)
    assert [uncached.call("a").cache_hit for _ in "ab"] == [False, False]


def test_output_that_fails_its_schema_goes_to_the_fallback_and_is_charged(declare, provider, call):
    agent = declare(Budget(daily=9), schema=Verdict, fallback_models=["gpt-4o-mini"])
    provider.script(Reply(text='{"label": "bug"}'), Reply(text=f"```json\n{GOOD}\n```"))

    result = call(agent, "x")

    assert (result["score"], result.fallback_reason) == (0.5, "quality_fail")
    assert all(attempt.cost > 0 for attempt in result.attempts)
    assert agent.stack.budgets.status()[0].spent == result.total_cost


def test_with_no_fallback_it_is_an_error_and_is_not_cached(declare, provider):
    agent = declare(Cache(), schema=Verdict)
    provider.script(Reply(text='{"label": "secret"}'), Reply(text=GOOD))
    with pytest.raises(OutputError, match="'score': Field required") as raised:
        agent.call("x")

    assert "secret" not in str(raised.value)
    assert (raised.value.text, raised.value.record.total_cost > 0) == ('{"label": "secret"}', True)
    assert agent.call("x")["label"] == "bug"


def test_a_dry_run_sends_nothing_and_bounds_the_cost(declare, provider, call):
    agent = declare(Budget(daily=9), max_tokens=50, retries=1, fallback_models=["gpt-4o-mini"])
    dry = call(agent, "x", dry_run=True)
    assert provider.count() == 0

    result = agent.call("x")
    assert (dry.model, dry.messages) == ("gpt-4o", provider.requests[0].body["messages"])
    assert result.total_cost < dry.max_cost == result.attempts[0].held
    assert 2 * dry.max_cost < dry.max_total_cost < 3 * dry.max_cost


def test_chunks_are_delivered_and_only_a_whole_stream_is_cached(declare, provider, call):
    agent, chunks = declare(cache=60, fallback_models=["gpt-4o-mini"]), []
    provider.script(Reply(text="a b c", cut_after=2), Reply(text="d e f"))
    with pytest.raises(StreamInterruptedError):
        call(agent, "x", on_chunk=chunks.append)
    assert (len(chunks), provider.count()) == (2, 1)

    chunks.clear()
    fresh, again = (call(agent, "x", on_chunk=chunks.append) for _ in "ab")

    assert ("".join(chunks[:3]), chunks[3:]) == ("d e f", ["d e f"])
    assert (fresh.streaming, fresh.output_tokens, fresh.content) == (True, 3, "d e f")
    assert (again.cache_hit, again.content) == (True, "d e f")


def test_a_callback_that_raises_ends_the_stream(declare, provider):
    agent = declare(Budget(daily=9), streaming=True)
    provider.script(Reply(chunks=50, chunk_delay=0.05))
    with pytest.raises(ZeroDivisionError):
        agent.call("x", on_chunk=lambda _: 1 / 0)
    assert (agent.stack.budgets.status()[0].held, provider.count()) == (0, 1)


def test_attachments(declare, provider, tmp_path):
    files = {"a.png": b"\x89PNG", "b.pdf": b"%PDF", "c.csv": "é,1".encode()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    url = f"{provider.openai_url}/d.jpg"

    declare().call("x", attachments=[*(tmp_path / name for name in files), url])

    _, image, pdf, text, link = provider.requests[0].body["messages"][0]["content"]
    assert image["image_url"]["url"] == "data:image/png;base64,iVBORw=="
    assert pdf["file"] == {"file_data": "data:application/pdf;base64,JVBERg==", "filename": "b.pdf"}
    assert (text["text"], link["image_url"]["url"]) == ("c.csv:\né,1", url)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs the parameter 'text'"),
        ({"txet": "x"}, "no parameter 'txet'. Did you mean 'text'"),
        ({"text": "x", "limit": "many"}, "'limit': Input should be a valid integer"),
        ({"text": "x", "attachments": ["gone.png"]}, "'gone.png' is missing"),
        ({"text": "x", "attachments": [b"bytes"]}, "a path or a URL, not bytes"),
        ({"text": "x", "on_chunk": 1}, "on_chunk"),
    ],
)
def test_bad_input_is_named_before_anything_is_sent(declare, provider, given, message):
    with pytest.raises(InputError, match=message):
        declare().call(**given)
    assert provider.count() == 0


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"temprature": 0}, "Did you mean 'temperature'"),
        ({"retries": -1}, "Sorter: retries"),
        ({"schema": dict}, "pydantic model"),
        ({"client": "openai"}, "Sorter.client must be an OpenAI"),
        ({"model": None}, "has no model"),
        ({"user_prompt": None}, "has no user_prompt"),
        ({"system_prompt": "Be {tone}"}, "blank {tone}"),
        ({"__annotations__": {"dry_run": bool}}, "parameter named 'dry_run'"),
        ({"defaults": {"modle": "x"}}, "agent_defaults has no option 'modle'"),
    ],
)
def test_a_bad_declaration_is_named(declare, attributes, message):
    with pytest.raises(InputError, match=message):
        declare(**attributes).call("x")


@pytest.mark.parametrize(
    "bad", [Reply(text="It is a bug."), Reply(text=GOOD, chunks=4, cut_after=2)]
)
def test_a_bad_stream_that_nobody_saw_goes_to_the_fallback(declare, provider, call, bad):
    agent = declare(
        Cache(), Budget(daily=9), schema=Verdict, streaming=True, fallback_models=["gpt-4o-mini"]
    )
    provider.always("gpt-4o", bad)
    provider.always("gpt-4o-mini", Reply(text=GOOD))

    result = call(agent, "x")

    assert (result["label"], result.status, result.chosen_model) == (
        "bug",
        "success",
        "gpt-4o-mini",
    )
    assert (result.streaming, result.used_fallback, len(result.attempts)) == (True, True, 2)
    assert agent.stack.budgets.status()[0].spent == result.total_cost
    assert not call(agent, "x").cache_hit


def test_text_that_was_delivered_is_not_followed_by_a_fallbacks(declare, provider):
    agent = declare(schema=Verdict, streaming=True, fallback_models=["gpt-4o-mini"])
    chunks = []
    with pytest.raises(OutputError):
        agent.call("x", on_chunk=chunks.append)
    assert ("".join(chunks), provider.count()) == ("Hello from the fake provider.", 1)


@pytest.mark.parametrize(
    ("sdk", "model"), [("openai", "gpt-4o"), ("anthropic", "claude-sonnet-4-6")]
)
def test_a_client_gives_the_address_and_key(declare, provider, call, sdk, model):
    with FakeProvider() as other:
        client = getattr(other, sdk)().with_options(api_key="its-own")
        assert call(declare(client=client, model=model), "x").total_cost > 0
        assert "its-own" in str(dict(other.requests[0].headers))
    assert provider.count() == 0
