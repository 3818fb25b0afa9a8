"""Fallback to another provider, account or region."""

import contextlib
import json
import subprocess
import sys

import anthropic
import httpx2
import openai
import pydantic
import pytest

from resilience import Fallback, Retry, StreamInterruptedError, Target, last_call
from resilience.clients.litellm_loader import load
from resilience.testing import FakeProvider, Reply, ToolCall
from tests.clients.test_sdk_surface import CHAT, CLAUDE, City, sync_and_async, within
from tests.clients.ways import (
    HELLO,
    MESSAGES,
    NOVA,
    WAYS,
    Caller,
    anthropic_client,
    converse,
    generate,
    openai_client,
    result,
)

SONNET, FLASH, MINI = "anthropic/claude-sonnet-4-6", "gemini/gemini-2.5-flash", "openai/gpt-4o-mini"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CROSSINGS = [
    ("openai-chat", SONNET),
    ("openai-chat", FLASH),
    ("openai-responses", SONNET),
    ("anthropic", MINI),
    ("anthropic", FLASH),
]


@pytest.fixture
def down(provider):
    """The primary's server. `provider` is the one that litellm reaches."""
    with FakeProvider() as primary:
        primary.always(Reply(status=503))
        yield primary


@pytest.fixture
def falling_to(make_local_stack):
    return lambda *targets: make_local_stack(Fallback(*targets), Retry(attempts=1))


@sync_and_async
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(("way", "target"), CROSSINGS)
async def test_the_other_provider_answers(
    provider, down, falling_to, way, target, stream, is_async
):
    caller = Caller((WAYS[way], is_async), down).using(falling_to(target))
    provider.always(Reply(input_tokens=100, output_tokens=20, cached_tokens=30))

    assert await caller.text(stream) == HELLO

    record = last_call()
    assert (record.chosen_model, record.attempts[1].provider) == (target, target.partition("/")[0])
    assert (record.input_tokens, record.output_tokens, record.cached_tokens) == (100, 20, 30)
    assert (record.total_cost > 0, record.cost_estimated) == (True, False)
    assert (down.count(), provider.count()) == (1, 1)


@sync_and_async
@pytest.mark.parametrize(("way", "target"), CROSSINGS)
async def test_errors_are_of_the_callers_sdk(provider, down, falling_to, way, target, is_async):
    caller = Caller((WAYS[way], is_async), down).using(falling_to(target))
    provider.script(Reply(cut_after=2), Reply(status=429))
    sdk = anthropic if way == "anthropic" else openai

    with pytest.raises(StreamInterruptedError) as broken:
        await caller.text(stream=True)
    with pytest.raises(sdk.RateLimitError):
        await caller.text(stream=False)

    assert isinstance(broken.value, sdk.APIConnectionError)
    assert [each.error_kind for each in last_call().attempts] == ["server", "rate_limit"]


@sync_and_async
async def test_openai_tools_and_structured_output_cross(provider, down, falling_to, is_async):
    client = falling_to(SONNET).wrap(openai_client(down, is_async))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    wants_tool = Reply(tool_calls=[ToolCall("weather", {"city": "Oslo"})])
    provider.script(wants_tool, wants_tool, *[Reply(text='{"name": "Oslo"}')] * 3)

    reply = await result(client.chat.completions.create(**CHAT, tools=tools))
    helper = client.chat.completions.stream(**CHAT, tools=[openai.pydantic_function_tool(City)])
    streamed = await within(helper, lambda stream: stream.get_final_completion())
    parsed = await result(client.chat.completions.parse(**CHAT, response_format=City))
    raw = await result(
        client.chat.completions.with_raw_response.parse(**CHAT, response_format=City)
    )
    helper = client.responses.stream(model="gpt-4o", input="Hi", text_format=City)
    response = await within(helper, lambda stream: stream.get_final_response())

    assert type(reply) is openai.types.chat.ChatCompletion
    for each in (reply, streamed):
        (call,) = each.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "weather",
            {"city": "Oslo"},
        )
    assert provider.requests[0].body["tools"][0]["input_schema"] == SCHEMA
    assert parsed.choices[0].message.parsed == response.output_parsed == City(name="Oslo")
    assert raw.parse().choices[0].message.parsed == City(name="Oslo")
    assert '"name"' in json.dumps(provider.requests[2].body)


@sync_and_async
async def test_anthropic_tools_and_structured_output_cross(provider, down, falling_to, is_async):
    client = falling_to(MINI).wrap(anthropic_client(down, is_async))
    asked = {**CLAUDE, "system": "Be brief", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    wants_tool = Reply(tool_calls=[ToolCall("weather", {"city": "Oslo"})])
    provider.script(wants_tool, wants_tool, Reply(text='{"name": "Oslo"}'), Reply(text="{"))

    reply = await result(client.messages.create(**asked))
    streamed = await within(client.messages.stream(**asked), lambda s: s.get_final_message())
    result_block = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Cold"}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result_block]},
    ]
    parsed = await result(
        client.messages.parse(**{**CLAUDE, "messages": history}, output_format=City)
    )
    with pytest.raises(pydantic.ValidationError):
        await result(client.messages.parse(**CLAUDE, output_format=City))

    assert type(reply) is anthropic.types.Message
    for each in (reply, streamed):
        assert (each.stop_reason, each.content[-1].input) == ("tool_use", {"city": "Oslo"})
    assert parsed.parsed_output == City(name="Oslo")
    sent = provider.requests[2].body
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "tool"]
    assert sent["response_format"]["type"] == "json_schema"
    assert (last_call().total_cost > 0, last_call().cost_estimated) == (True, False)


def chat_with(**more):
    return openai_client, SONNET, lambda client: client.chat.completions.create(**{**CHAT, **more})


def message_with(**more):
    return anthropic_client, MINI, lambda client: client.messages.create(**{**CLAUDE, **more})


STORED_FILE = [{"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (chat_with(n=2), "has n,"),
        (chat_with(logprobs=True), "logprobs"),
        (chat_with(temperature=1.5), "temperature"),
        (chat_with(extra_body={"guided_json": {}}), "guided_json"),
        (chat_with(response_format={"type": "json_object"}), "JSON mode"),
        (chat_with(messages=STORED_FILE), "a file"),
        (message_with(tools=[{"type": "web_search_20250305", "name": "web_search"}]), "a tool"),
        (
            message_with(messages=[*MESSAGES, {"role": "assistant", "content": "{"}]),
            "start of a reply",
        ),
        (message_with(inference_geo="us"), "inference_geo"),
        (
            (
                openai_client,
                SONNET,
                lambda c: c.responses.create(model="gpt-4o", input="Hi", previous_response_id="r"),
            ),
            "previous_response_id",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_is_never_sent_with_its_meaning_changed(provider, down, falling_to, case, reason):
    connect, target, ask = case

    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="503"):
        ask(falling_to(target).wrap(connect(down, False)))

    skipped = last_call().attempts[1]
    assert (skipped.short_circuited_by, skipped.cost, provider.count()) == ("unsuitable", 0, 0)
    assert reason in skipped.error


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


NOTES = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Hi"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
ONLY_F = [{"type": "function", "function": {"name": "f"}}]
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": ONLY_F}}
NAMED = [{"role": "user", "content": "Hi", "name": name} for name in ("ann", "bob")]


def test_a_text_document_is_not_dropped_on_the_way(provider, down, falling_to):
    client = falling_to(MINI).wrap(down.anthropic())

    with pytest.raises(anthropic.APIStatusError):
        client.messages.create(**CLAUDE | {"messages": saying(NOTES)})

    assert (provider.count(), "document" in last_call().attempts[1].error) == (0, True)


@pytest.mark.parametrize("by_litellm", [False, True])
@pytest.mark.parametrize(
    "more",
    [
        {"messages": saying(AUDIO)},
        {"messages": NAMED},
        {"messages": [*MESSAGES, {"role": "assistant", "content": "Hello"}]},
        {"response_format": {"type": "json_object"}},
        {"tools": ONLY_F, "tool_choice": ALLOWED},
    ],
    ids=["audio", "speakers", "last-word", "json-mode", "refused-by-litellm"],
)
def test_what_litellm_drops_or_refuses_goes_to_the_next_target(down, falling_to, more, by_litellm):
    stack = falling_to(SONNET, "gpt-4o-mini")
    down.always("gpt-4o-mini", Reply())

    if by_litellm:
        stack.completion(**CHAT | more, api_base=down.openai_url)
    else:
        stack.wrap(down.openai()).chat.completions.create(**CHAT | more)

    kinds = [each.error_kind for each in last_call().attempts]
    assert kinds == ["server", "refused_unsuitable", None]


def test_gemini_is_skipped_where_tool_calls_must_not_be_parallel(provider, down, falling_to):
    client = falling_to(FLASH, SONNET).wrap(down.openai())

    client.chat.completions.create(**CHAT, tools=ONLY_F, parallel_tool_calls=False)

    assert (last_call().chosen_model, provider.count()) == (SONNET, 1)


def give_result(client, **answer):
    used = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "c", **answer}
    turns = [*MESSAGES, {"role": "assistant", "content": [used]}, *saying(answer)]
    client.messages.create(**CLAUDE | {"messages": turns})


@pytest.mark.parametrize("target", [MINI, FLASH])
@pytest.mark.parametrize("content", ["No such city", [{"type": "text", "text": "No such city"}]])
def test_a_tool_that_failed_is_still_said_to_have(provider, down, falling_to, target, content):
    client = falling_to(target).wrap(down.anthropic())

    give_result(client, content=content, is_error=True)
    give_result(client, content=content, is_error=False)

    failed, worked = (json.dumps(request.body) for request in provider.requests)
    assert ("Error:" in failed, "No such city" in failed, "Error:" in worked) == (True, True, False)


def test_a_document_in_a_tool_result_is_not_sent_as_an_image(provider, down, falling_to):
    source = {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}
    client = falling_to(MINI).wrap(down.anthropic())

    with pytest.raises(anthropic.APIStatusError, match="503"):
        give_result(client, content=[{"type": "document", "source": source}])

    assert (provider.count(), "a document" in last_call().attempts[1].error) == (0, True)


def ask_messages(client, link):
    part = {"type": "image", "source": {"type": "url", "url": link}}
    if link.startswith("data:"):
        part["source"] = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    give_result(client, content=[part])


def ask_chat(client, link):
    used = {"type": "function", "id": "c", "function": {"name": "f", "arguments": "{}"}}
    part = {"type": "image_url", "image_url": {"url": link}}
    answer = {"role": "tool", "tool_call_id": "c", "content": [part]}
    turns = [*MESSAGES, {"role": "assistant", "tool_calls": [used]}, answer]
    client.chat.completions.create(**CHAT | {"messages": turns})


def ask_responses(client, link):
    used = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    part = {"type": "input_image", "image_url": link}
    if link.endswith(".pdf"):
        part = {"type": "input_file", "file_url": link}
    answer = {"type": "function_call_output", "call_id": "c", "output": [part]}
    client.responses.create(model="gpt-4o", input=[*MESSAGES, used, answer])


@pytest.mark.parametrize("name", ["gone.png", "gone.pdf"])
@pytest.mark.parametrize("ask", [ask_messages, ask_chat, ask_responses])
def test_a_link_in_a_tool_result_is_not_dropped_for_gemini(provider, down, falling_to, ask, name):
    client = falling_to(FLASH).wrap(down.anthropic() if ask is ask_messages else down.openai())

    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="503"):
        ask(client, f"{down.url}/{name}")
    assert (provider.count(), "a link" in last_call().attempts[1].error) == (0, True)

    ask(client, "data:image/png;base64,AAAA")
    assert "AAAA" in json.dumps(provider.requests[0].body)


@pytest.mark.parametrize("status", [403, 503])
def test_a_link_that_fails_is_not_the_providers_failure(
    provider, down, falling_to, monkeypatch, status
):
    with FakeProvider() as images:
        images.always(Reply(status=status, body="No"))
        monkeypatch.setattr(load(), "user_url_allowed_hosts", [images.url.removeprefix("http://")])
        image = {"type": "image_url", "image_url": {"url": f"{images.url}/a.png"}}
        nova = f"bedrock/{NOVA[0]}"
        stack = falling_to(nova, "gpt-4o-mini")
        down.always("gpt-4o-mini", Reply())

        stack.wrap(down.openai()).chat.completions.create(**CHAT | {"messages": saying(image)})
        assert last_call().attempts[1].short_circuited_by == "unsuitable"

        with pytest.raises(openai.APIConnectionError):
            stack.completion(model=nova, messages=saying(image))
        assert (last_call().error_kind, last_call().total_cost) == ("invalid", 0)

    stack.completion(model=nova, messages=MESSAGES)
    assert last_call().chosen_model == nova


def test_another_key_stays_with_the_clients_own_server(provider, down, falling_to):
    down.script(Reply(status=401), Reply())
    client = down.openai(api_key="first", project="of-the-first")
    stack = falling_to(Target("gpt-4o", params={"api_key": "second"}))

    stack.wrap(client).chat.completions.create(**CHAT)

    sent = down.requests[1]
    assert (sent.headers["authorization"], provider.count()) == ("Bearer second", 0)
    assert ("openai-project" in sent.headers, sent.body) == (False, CHAT)
    assert (client.api_key, client.project) == ("first", "of-the-first")


def test_a_targets_sending_options_stay_out_of_the_body(provider, down, falling_to):
    params = {"extra_headers": {"x-a": "1"}, "extra_body": {"top_k": 2}, "timeout": 5}
    stack = falling_to(Target("gpt-4o", client=provider.openai(), params=params))

    stack.wrap(down.openai()).chat.completions.create(**CHAT)

    (sent,) = provider.requests
    assert (sent.headers["x-a"], sent.body) == ("1", CHAT | {"top_k": 2})


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_an_embedding_crosses_to_the_same_model(provider, down, falling_to):
    asked = {"model": "text-embedding-3-small", "input": ["a", "b"]}
    access = {"api_base": provider.url, "api_key": "its own", "api_version": "2024-10-21"}
    stack = falling_to(Target("azure/text-embedding-3-small", params=access))

    reply = stack.wrap(down.openai()).embeddings.create(**asked)

    assert (last_call().attempts[1].provider, last_call().input_tokens) == ("azure", 10)
    assert reply.data == provider.openai().embeddings.create(**asked).data


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(("way", "target"), CROSSINGS)
async def test_a_crossing_with_no_usage_is_an_estimate(
    provider, down, falling_to, way, target, stream
):
    provider.always(Reply(usage=None))

    assert await Caller((WAYS[way], False), down).using(falling_to(target)).text(stream) == HELLO

    assert (last_call().total_cost > 0, last_call().cost_estimated) == (True, True)


def test_bookkeeping_and_defaults_do_not_stop_a_crossing(provider, down, falling_to):
    client = falling_to(Target(SONNET, params={"temperature": 0.5})).wrap(down.openai())

    client.chat.completions.create(**CHAT, n=1, store=True, metadata={"a": "b"}, temperature=0)
    falling_to(SONNET).wrap(down.openai()).chat.completions.create(**CHAT, temperature=0)

    assert [request.body["temperature"] for request in provider.requests] == [0.5, 0]


SECRETS = {"extra_headers": {"X-Secret": "canary"}, "extra_query": {"token": "canary"}}


@pytest.mark.parametrize("kind", ["name", "same SDK", "other SDK", "async client", "params"])
def test_no_key_or_header_goes_to_another_server(provider, down, falling_to, kind):
    target = {
        "name": SONNET,
        "same SDK": Target("gpt-4o", client=provider.openai(api_key="other")),
        "other SDK": Target("claude-sonnet-4-6", client=provider.anthropic(api_key="other")),
        "async client": Target("gpt-4o", client=provider.async_openai(api_key="other")),
        "params": Target("gpt-4o", params={"api_base": provider.openai_url, "api_key": "other"}),
    }[kind]
    client = down.openai(api_key="canary", default_headers={"X-Team": "canary"})

    reply = falling_to(target).wrap(client).chat.completions.create(**CHAT, **SECRETS)

    (request,) = provider.requests
    assert reply.choices[0].message.content == HELLO
    assert "canary" not in f"{request.headers} {request.query} {request.body}"
    assert ("other" in str(request.headers)) == (kind != "name")
    assert "other" not in str(request.body)


def test_litellm_keeps_a_key_for_its_own_provider_only(provider, down, falling_to):
    stack = falling_to("gpt-4o-mini", SONNET)

    stack.completion(
        **CHAT, api_base=down.openai_url, api_key="canary", extra_headers={"X": "canary"}
    )

    assert ["canary" in str(request.headers) for request in down.requests] == [True, True]
    assert ["canary" in str(request.headers) for request in provider.requests] == [False]


@pytest.mark.parametrize(
    ("model", "target", "sent"),
    [
        ("openai/gpt-4o", SONNET, SONNET),
        ("gpt-4o", MINI, "gpt-4o-mini"),
        ("gpt-4o", "meta/x", "meta/x"),
    ],
)
def test_a_name_that_the_same_server_knows_stays_there(down, falling_to, model, target, sent):
    down.always(sent, Reply())

    falling_to(target).wrap(down.openai()).chat.completions.create(model=model, messages=MESSAGES)

    assert [request.model for request in down.requests] == [model, sent]


@pytest.mark.parametrize(
    ("url", "model", "target", "stays"),
    [
        ("https://openrouter.ai/api/v1", "qwen/qwen3-32b", SONNET, True),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile", "openai/gpt-oss-120b", True),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile", SONNET, False),
        ("https://api.deepseek.com", "deepseek-chat", MINI, False),
        ("https://api.openai.com/v1", "gpt-4o", "claude-sonnet-4-6", False),
    ],
)
def test_known_hosts_keep_the_models_that_they_sell(
    provider, falling_to, url, model, target, stays
):
    asked = []

    def refuse(request):
        asked.append(json.loads(request.content)["model"])
        return httpx2.Response(503, json={})

    mocked = httpx2.Client(transport=httpx2.MockTransport(refuse))
    client = falling_to(target).wrap(openai.OpenAI(base_url=url, api_key="k", http_client=mocked))

    with contextlib.suppress(openai.InternalServerError):
        client.chat.completions.create(model=model, messages=MESSAGES)

    assert (asked, provider.count()) == (([model, target], 0) if stays else ([model], 1))


@pytest.mark.parametrize("stream", [False, True])
def test_google_and_bedrock_fall_back_to_another_client(provider, down, falling_to, stream):
    gemini = Target("gemini-2.5-pro", client=provider.google(), params={"top_k": 3})
    google = falling_to(SONNET, gemini).wrap(down.google())
    bedrock = falling_to(Target(NOVA[0], client=provider.bedrock())).wrap(down.bedrock())

    list(generate(google, "gemini-2.5-flash", stream))
    assert last_call().attempts[1].short_circuited_by == "unsuitable"
    list(converse(bedrock, NOVA[0], stream))

    assert [request.model for request in provider.requests] == ["gemini-2.5-pro", NOVA[0]]
    assert provider.requests[0].body["generationConfig"]["topK"] == 3


def test_litellm_is_imported_only_when_needed_and_off_the_loop(provider, down, tmp_path):
    (tmp_path / ".env").write_text("FROM_DOTENV=1\n")
    program = f"""
import asyncio, os, sys, time, openai
from resilience import Fallback, Retry, Stack
Stack(Fallback("gpt-4o-mini", "{MINI}")).wrap(openai.OpenAI())
Stack(Fallback("gpt-4o-mini"))(lambda: None)
assert "litellm" not in sys.modules

async def main():
    stack = Stack(Fallback("{SONNET}"), Retry(attempts=1))
    client = stack.wrap(openai.AsyncOpenAI(base_url="{down.openai_url}"))
    assert not hasattr(sys.modules.get("litellm"), "completion")
    reply = await client.chat.completions.create(**{CHAT})
    print(reply.choices[0].message.content, "FROM_DOTENV" in os.environ)

asyncio.run(main())
"""
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )

    assert ran.stdout == f"{HELLO} False\n", ran.stderr
