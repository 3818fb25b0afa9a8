"""The many ways in which openai and anthropic send a request and hand over its reply."""

import copy
import importlib
import io
import json

import anthropic
import httpx2
import openai
import pydantic
import pytest

from resilience import (
    Budget,
    DeadlineExceededError,
    Fallback,
    RefusedError,
    Retry,
    Timeout,
    UnknownPriceError,
    context,
    last_call,
)
from resilience.core.importing import when_imported
from resilience.testing import Reply
from tests.clients.ways import (
    HELLO,
    MESSAGES,
    anthropic_client,
    azure_client,
    openai_client,
    result,
)

CHAT = {"model": "gpt-4o", "messages": MESSAGES}
CLAUDE = {"model": "claude-sonnet-4-6", "messages": MESSAGES, "max_tokens": 100}
sync_and_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


class City(pydantic.BaseModel):
    name: str


@pytest.fixture
def stack(make_local_stack, clock):
    return make_local_stack(Retry(attempts=3), Budget(daily=10), clock=clock)


def settled(stack):
    (status,) = stack.budgets.status()
    assert status.held == 0
    return status.spent


def test_a_wrapped_client_keeps_its_type_and_leaves_the_original_alone(stack, provider):
    original = provider.openai(max_retries=1)
    client = stack.wrap(original)
    provider.script(Reply(status=500, retry_after=0.001))

    original.chat.completions.create(**CHAT)

    assert isinstance(client, openai.OpenAI)
    assert (type(original), original.max_retries) == (openai.OpenAI, 1)
    assert (provider.count(), settled(stack)) == (2, 0)


@pytest.mark.parametrize("thing", [object(), openai, openai.OpenAI, "gpt-4o", None])
def test_what_cannot_be_wrapped_is_refused_with_advice(stack, thing):
    with pytest.raises(TypeError, match=r"cannot wrap.*@stack"):
        stack.wrap(thing)


def test_copies_and_nested_wrapping_count_each_request_once(stack, provider, make_local_stack):
    outer = make_local_stack(Budget(daily=10), namespace="outer")
    client = outer.wrap(stack.wrap(stack.wrap(provider.openai(), team="a")), plan="free")

    client.with_options(timeout=5).copy().chat.completions.create(**CHAT)

    assert settled(stack) == settled(outer) == last_call().total_cost > 0
    assert (provider.count(), last_call().labels) == (1, {"team": "a", "plan": "free"})


def test_the_clients_own_retries_become_attempts(make_local_stack, provider, clock):
    client = make_local_stack(clock=clock).wrap(provider.anthropic(max_retries=4))
    provider.always(Reply(status=500))

    with pytest.raises(anthropic.InternalServerError):
        client.messages.create(**CLAUDE)

    assert provider.count() == len(last_call().attempts) == 5


def test_an_endpoint_that_runs_no_model_keeps_the_clients_retries(stack, provider):
    provider.always(Reply(status=500, headers={"retry-after-ms": "1"}))

    with pytest.raises(openai.InternalServerError):
        stack.wrap(provider.openai(max_retries=1)).models.list()

    assert provider.count() == 2


def test_an_unpriced_endpoint_never_passes_as_free(stack, provider, make_local_stack):
    with pytest.raises(UnknownPriceError):
        stack.wrap(provider.openai()).images.generate(model="gpt-image-1", prompt="A cat")
    assert provider.count() == 0

    provider.always(Reply(body={"created": 1, "data": [{"url": "cat.png"}]}))
    client = make_local_stack(Budget(daily=1, enforcement="soft")).wrap(provider.openai())
    assert client.images.generate(prompt="A cat").data[0].url == "cat.png"
    assert last_call().total_cost is None
    assert "model" not in provider.requests[-1].body


class Pipe(io.RawIOBase):
    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto

    def readable(self):
        return True


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
def test_a_retried_upload_is_whole_and_does_not_fall_back(make_local_stack, provider, clock, kind):
    stack = make_local_stack(Fallback("gpt-4o-mini"), Retry(attempts=2), clock=clock)
    provider.always(Reply(body={"error": {}}, status=500))

    with pytest.raises(openai.InternalServerError):
        stack.wrap(provider.openai()).audio.transcriptions.create(
            model="whisper-1", file=("a.wav", kind(b"sound" * 9))
        )

    assert [b"sound" * 9 in request.body for request in provider.requests] == [True, True]


def test_extra_body_is_read_and_arguments_are_not_changed(make_local_stack, provider):
    client = make_local_stack(Fallback("gpt-4.1"), Retry(attempts=1)).wrap(provider.openai())
    arguments = {**CHAT, "stream": True, "extra_body": {"model": "gpt-4o-mini", "top_k": 3}}
    before = copy.deepcopy(arguments)
    provider.script("gpt-4o-mini", Reply(status=500))

    chunks = list(client.chat.completions.create(**arguments))

    assert [(r.model, r.body["top_k"]) for r in provider.requests] == [
        ("gpt-4o-mini", 3),
        ("gpt-4.1", 3),
    ]
    assert arguments == before
    assert all(chunk.choices for chunk in chunks)


def test_a_generator_of_messages_survives_a_retry(stack, provider):
    provider.script(Reply(status=529))
    messages = (
        {"role": "user", "content": (b for b in [{"type": "text", "text": "Hi"}])} for _ in "1"
    )

    stack.wrap(provider.anthropic()).messages.create(**{**CLAUDE, "messages": messages})

    first, second = (request.body["messages"] for request in provider.requests)
    assert first == second == [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


def test_a_bad_key_pauses_only_itself(make_local_stack, provider):
    client = make_local_stack().wrap(provider.openai(api_key="bad"))
    provider.script(Reply(status=401), Reply(status=401))
    with pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**CHAT)

    client.api_key = "good"
    with pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**CHAT, extra_headers={"Authorization": "Bearer tenant"})

    assert client.chat.completions.create(**CHAT).choices[0].message.content == HELLO


PARSERS = {
    "chat": (openai_client, lambda c: c.chat.completions.parse(**CHAT, response_format=City)),
    "responses": (
        openai_client,
        lambda c: c.responses.parse(model="gpt-4o", input="Hi", text_format=City),
    ),
    "messages": (anthropic_client, lambda c: c.messages.parse(**CLAUDE, output_format=City)),
}


@sync_and_async
@pytest.mark.parametrize("api", PARSERS)
async def test_a_reply_that_fails_to_parse_is_charged(stack, provider, api, is_async):
    connect, parse = PARSERS[api]
    client = stack.wrap(connect(provider, is_async))
    provider.script(
        Reply(text='{"name": "Oslo"}'), Reply(text="{", input_tokens=70, output_tokens=9)
    )

    assert "City(name='Oslo')" in repr(await result(parse(client)))
    first = last_call()
    with pytest.raises(pydantic.ValidationError):
        await result(parse(client))

    record = last_call()
    assert (record.input_tokens, record.output_tokens, record.cost_estimated) == (70, 9, False)
    assert (provider.count(), record.error_kind) == (2, "parse")
    assert settled(stack) == first.total_cost + record.total_cost


def test_an_error_body_with_status_200_is_retried(stack, provider):
    provider.script(*[Reply(body={"error": {"code": 502, "message": "Upstream failed"}})] * 2)
    client = stack.wrap(provider.openai())

    assert client.chat.completions.parse(**CHAT).choices[0].message.content == HELLO
    assert [each.error_kind for each in last_call().attempts] == ["server", "server", None]


HELPERS = {
    "chat": (openai_client, lambda c: c.chat.completions.stream(**CHAT), "get_final_completion"),
    "responses": (
        openai_client,
        lambda c: c.responses.stream(model="gpt-4o", input="Hi"),
        "get_final_response",
    ),
    "messages": (anthropic_client, lambda c: c.messages.stream(**CLAUDE), "get_final_message"),
    "beta": (anthropic_client, lambda c: c.beta.messages.stream(**CLAUDE), "get_final_message"),
}


async def within(manager, use):
    if hasattr(manager, "__aenter__"):
        async with manager as entered:
            return await result(use(entered))
    with manager as entered:
        return use(entered)


@sync_and_async
@pytest.mark.parametrize("api", HELPERS)
async def test_stream_helpers(stack, provider, api, is_async):
    connect, helper, final = HELPERS[api]
    client = stack.wrap(connect(provider, is_async))
    provider.script(
        Reply(status=500), Reply(input_tokens=25, output_tokens=15), Reply(stall_after=3)
    )

    assert HELLO in repr(await within(helper(client), lambda stream: getattr(stream, final)()))
    whole = last_call()
    kept = await within(helper(client), lambda stream: [stream])

    assert (whole.input_tokens, whole.output_tokens, len(whole.attempts)) == (25, 15, 2)
    assert (last_call().status, last_call().cost_estimated) == ("success", True), kept
    assert settled(stack) == whole.total_cost + last_call().total_cost


RESOURCES = {
    "openai": (openai_client, lambda client: client.chat.completions, CHAT),
    "anthropic": (anthropic_client, lambda client: client.messages, CLAUDE),
}


async def listed(items):
    items = await result(items)
    return [each async for each in items] if hasattr(items, "__anext__") else list(items)


@sync_and_async
@pytest.mark.parametrize("sdk", RESOURCES)
async def test_raw_and_streaming_responses(stack, provider, sdk, is_async):
    connect, resource, asked = RESOURCES[sdk]
    calls = resource(stack.wrap(connect(provider, is_async)))
    provider.always(Reply(input_tokens=25, output_tokens=15))
    records = []

    def charged():
        records.append(last_call())
        return (last_call().total_tokens, last_call().cost_estimated) == (40, False)

    raw = await result(calls.with_raw_response.create(**asked))
    assert charged()
    assert (raw.status_code, HELLO in repr(await result(raw.parse()))) == (200, True)

    body = await within(calls.with_streaming_response.create(**asked), lambda r: r.json())
    assert charged()
    assert HELLO in json.dumps(body)

    raw = await result(calls.with_raw_response.create(**asked, stream=True))
    events = await listed(raw.parse())
    assert charged()
    assert "text/event-stream" in raw.headers["content-type"]

    manager = calls.with_streaming_response.create(**asked, stream=True)
    lines = await within(
        manager, lambda r: listed(r.iter_lines()) if is_async else list(r.iter_lines())
    )
    assert charged()
    data = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert (len(data), "data: [DONE]" in lines) == (len(events), sdk == "openai")

    await within(calls.with_streaming_response.create(**asked, stream=True), lambda _: None)
    assert not charged()
    assert settled(stack) == sum(record.total_cost for record in records)


def test_a_stream_keeps_its_type_and_its_labels(stack, provider):
    with context(tenant="acme"):
        stream = stack.wrap(provider.anthropic()).messages.create(**CLAUDE, stream=True)

    assert isinstance(stream, anthropic.Stream)
    assert [event.type for event in stream].count("message_start") == 1
    assert (stream.record.labels, stream.response.is_closed) == ({"tenant": "acme"}, True)


def test_streams_give_their_connections_back(make_stack, provider):
    pool = httpx2.Client(limits=httpx2.Limits(max_connections=2), timeout=httpx2.Timeout(5, pool=1))
    client = make_stack(Retry(attempts=1), Budget(daily=10)).wrap(provider.openai(http_client=pool))
    kept = []
    for step in [Reply(), Reply(stall_after=2), Reply(cut_after=2), Reply(error_after=2)] * 5:
        provider.script(step)
        kept.append(stream := client.chat.completions.create(**CHAT, stream=True))
        if step.stall_after:
            stream.close()
        elif step.breaks_after:
            with pytest.raises(openai.APIError):
                list(stream)
        else:
            list(stream)

    assert client.chat.completions.create(**CHAT).choices[0].message.content == HELLO
    provider.wait_until_idle()


def test_waiting_for_a_pooled_connection_keeps_the_deadline(make_local_stack, provider):
    bare = provider.openai(http_client=httpx2.Client(limits=httpx2.Limits(max_connections=1)))
    provider.script(Reply(stall_after=1))
    with bare.chat.completions.create(**CHAT, stream=True), pytest.raises(DeadlineExceededError):
        make_local_stack(Timeout(total=0.1)).wrap(bare).chat.completions.create(**CHAT)

    assert provider.count() == 1


def test_an_azure_deployment_client_falls_back_to_another_deployment(make_local_stack, provider):
    bare = openai.AzureOpenAI(azure_deployment="gpt-4o", api_key="key")
    provider.always("gpt-4o", Reply(status=500))

    make_local_stack(Fallback("gpt-4o-mini"), Retry(attempts=1)).wrap(bare).chat.completions.create(
        **CHAT
    )

    assert provider.requests[-1].path == "/openai/deployments/gpt-4o-mini/chat/completions"


def test_a_background_response_keeps_its_hold_counted(stack, provider):
    provider.always(Reply(body={"id": "r", "object": "response", "status": "queued", "output": []}))

    stack.wrap(provider.openai()).responses.create(
        model="gpt-4o", input="Hi", max_output_tokens=10_000, background=True
    )

    (status,) = stack.budgets.status()
    assert status.spent + status.unconfirmed >= 0.1


def test_the_module_level_client_is_seen(stack, provider, monkeypatch):
    monkeypatch.setattr(openai, "_client", None)
    monkeypatch.setattr(openai, "api_type", "openai")
    monkeypatch.setattr(openai, "base_url", f"http://localhost:{provider.url.rpartition(':')[2]}/")

    stack(lambda: openai.chat.completions.create(**CHAT))()

    assert last_call().attempts[0].endpoint.startswith("localhost:")
    assert settled(stack) > 0


def test_an_unknown_release_of_an_sdk_can_still_be_imported(tmp_path, monkeypatch, caplog):
    (tmp_path / "odd_sdk.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    when_imported("odd_sdk", lambda module: module.missing)

    assert importlib.import_module("odd_sdk")
    assert "odd_sdk is not one that" in caplog.text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"api_key": lambda: "first"}, {"api_key": lambda: "second"}),
        ({"project": "a"}, {"project": "b"}),
        ({"organization": "a"}, {}),
    ],
    ids=["callable-key", "project", "organization"],
)
def test_a_pause_stops_only_its_own_account(make_local_stack, provider, first, second):
    stack = make_local_stack(Retry(attempts=1))
    paused, other = (stack.wrap(provider.openai(**each)) for each in (first, second))
    provider.script(Reply(status=429, retry_after=60))
    with pytest.raises(openai.RateLimitError):
        paused.chat.completions.create(**CHAT)

    assert other.chat.completions.create(**CHAT).choices
    with pytest.raises(RefusedError):
        paused.with_options(timeout=5).chat.completions.create(**CHAT)


@sync_and_async
async def test_a_raw_response_is_judged_by_its_reply(make_local_stack, provider, is_async):
    fallback = Fallback("gpt-4o-mini", when=lambda reply: not reply.choices[0].message.parsed.name)
    provider.script(Reply(text='{"name": ""}'), Reply(text='{"name": "Oslo"}'))
    chat = make_local_stack(fallback).wrap(openai_client(provider, is_async)).chat

    raw = await result(chat.completions.with_raw_response.parse(**CHAT, response_format=City))

    assert raw.parse().choices[0].message.parsed == City(name="Oslo")


def test_a_post_to_a_whole_address_is_charged(stack, provider):
    address = f"{provider.openai_url}/chat/completions"

    stack.wrap(provider.openai()).post(address, body=CHAT, cast_to=object)

    assert stack.budgets.status()[0].spent > 0


def test_an_azure_deployment_names_a_request_that_has_no_model(stack, provider):
    client = azure_client(provider, is_async=False, azure_deployment="gpt-4o")

    stack.wrap(client).chat.completions.create(model=None, messages=MESSAGES)

    assert (last_call().model, last_call().total_cost > 0) == ("gpt-4o", True)
