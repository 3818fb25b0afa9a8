import gc

import pytest

from resilience import Budget, Fallback, Retry, UnknownPriceError, context, last_call
from resilience.testing import Reply, ToolCall
from tests.clients.test_sdk_surface import CHAT, sync_and_async
from tests.clients.ways import GEMINI, HELLO, NOVA, WAYS, Caller, converse, generate, result


@sync_and_async
async def test_each_step_of_function_calling_is_a_call(make_local_stack, provider, clock, is_async):
    records = []
    stack = make_local_stack(Retry(attempts=2), sinks=[records.append], clock=clock)
    client, inner = stack.wrap(provider.google()), stack.wrap(provider.openai())

    def weather(city: str) -> str:
        """The weather in a city."""
        return inner.chat.completions.create(**CHAT).choices[0].message.content

    provider.script(
        GEMINI[0], Reply(tool_calls=[ToolCall("weather", {"city": "Oslo"})]), Reply(status=503)
    )
    models = client.aio.models if is_async else client.models

    reply = await result(
        models.generate_content(model=GEMINI[0], contents="Hi", config={"tools": [weather]})
    )

    stack.flush()
    assert reply.text == HELLO
    assert [(r.model, len(r.attempts)) for r in records] == [
        (GEMINI[0], 1),
        ("gpt-4o", 1),
        (GEMINI[0], 2),
    ]


def test_a_judge_sees_the_sdks_response(make_local_stack, provider):
    stack = make_local_stack(Fallback(GEMINI[1], when=lambda reply: reply.text == "Pass"))
    provider.script(Reply(text="Pass"))

    chat = stack.wrap(provider.google()).chats.create(model=GEMINI[0])
    gc.collect()

    assert chat.send_message("Hi").text == HELLO
    assert last_call().fallback_reason == "quality_fail"


def test_dropping_a_wrapped_client_leaves_the_original_open(make_local_stack, provider):
    original = provider.google()
    make_local_stack().wrap(original)
    gc.collect()

    assert generate(original, GEMINI[0], False).text == HELLO


def test_a_lazy_stream_keeps_the_labels_that_it_started_with(make_local_stack, provider):
    client = make_local_stack(Budget(daily=1, per="tenant")).wrap(provider.google())
    with context(tenant="acme"):
        stream = generate(client, GEMINI[0], True)

    assert "".join(chunk.text or "" for chunk in stream) == HELLO
    assert stream.record.labels == {"tenant": "acme"}


def test_google_embeddings_are_charged(make_local_stack, provider):
    client = make_local_stack(Budget(daily=1)).wrap(provider.google())
    provider.always(Reply(body={"embeddings": [{"values": [0.5]}]}))

    reply = client.models.embed_content(model="gemini-embedding-001", contents="word " * 400)

    assert reply.embeddings[0].values == [0.5]
    assert (last_call().total_cost > 0, last_call().cost_estimated) == (True, True)
    assert 400 <= last_call().input_tokens <= 2100


def test_what_cannot_be_priced_is_refused_under_a_hard_budget(make_local_stack, provider):
    stack = make_local_stack(Budget(daily=1))
    google, bedrock = stack.wrap(provider.google()), stack.wrap(provider.bedrock())

    for ask in (
        lambda: google.caches.create(model=GEMINI[0], config={"contents": "Hi"}),
        lambda: google.interactions.create(model=GEMINI[0], input="Hi"),
        lambda: bedrock.invoke_model(modelId=NOVA[0], body=b"{}"),
    ):
        with pytest.raises(UnknownPriceError):
            ask()

    assert provider.count() == 0


def test_bedrocks_own_retries_become_attempts_and_stay_on_the_original(
    make_local_stack, provider, clock
):
    original = provider.bedrock(retries={"total_max_attempts": 2, "mode": "standard"})
    client = make_local_stack(clock=clock).wrap(original)
    provider.always(Reply(status=500, headers={"x-amz-retry-after": "1"}))

    with pytest.raises(client.exceptions.InternalServerException):
        converse(client, NOVA[0], False)
    assert provider.count() == len(last_call().attempts) == 2

    with pytest.raises(original.exceptions.InternalServerException):
        converse(original, NOVA[0], False)
    assert provider.count() == 4


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
async def test_a_count_that_is_no_number_loses_no_gemini_reply(provider, make_local_stack, stream):
    provider.always(Reply(usage={"promptTokenCount": "many"}))
    caller = Caller((WAYS["google"], False), provider).using(make_local_stack())

    assert await caller.text(stream) == HELLO

    assert (last_call().total_cost > 0, last_call().cost_estimated) == (True, True)


def test_a_reply_that_botocore_cannot_parse_is_charged(provider, make_local_stack):
    provider.always(Reply(usage={"inputTokens": "many"}))

    with pytest.raises(ValueError, match="many"):
        converse(make_local_stack().wrap(provider.bedrock()), NOVA[0], stream=False)

    assert (provider.count(), last_call().total_cost > 0) == (1, True)
