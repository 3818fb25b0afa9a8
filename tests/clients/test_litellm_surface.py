"""litellm's functions besides `completion`, inside decorated functions and runs."""

import io
import json
import pkgutil
from decimal import Decimal

import pytest

from resilience import (
    Budget,
    BudgetExceededError,
    Fallback,
    ResilienceError,
    Retry,
    StreamInterruptedError,
    UnknownPriceError,
    Usage,
    last_call,
)
from resilience.clients.litellm_loader import load
from resilience.testing import Reply
from tests.clients.test_sdk_surface import settled, sync_and_async
from tests.clients.ways import MESSAGES, result

litellm = load()
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")

HAIKU, GPT, FLASH = "anthropic/claude-haiku-4-5", "openai/gpt-4o", "gemini/gemini-2.5-flash"
ANTHROPIC = {"messages": MESSAGES, "max_tokens": 50}
GOOGLE = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
STREAMED = ANTHROPIC | {"stream": True}
PRICED = [
    ("anthropic.messages.acreate", HAIKU, ANTHROPIC),
    ("anthropic.messages.acreate", HAIKU, STREAMED),
    ("anthropic.messages.acreate", GPT, STREAMED),
    ("anthropic.messages.create", GPT, ANTHROPIC),
    ("anthropic.messages.create", FLASH, STREAMED),
    ("anthropic_messages", HAIKU, ANTHROPIC),
    ("generate_content", FLASH, GOOGLE),
    ("agenerate_content", FLASH, GOOGLE),
    ("agenerate_content", GPT, GOOGLE),
    ("google_genai.generate_content_stream", FLASH, GOOGLE),
    ("google_genai.agenerate_content_stream", FLASH, GOOGLE),
    ("google_genai.agenerate_content_stream", HAIKU, GOOGLE),
    ("completion_with_retries", HAIKU, ANTHROPIC),
]


@pytest.fixture
def stack(make_local_stack, clock):
    return make_local_stack(Retry(attempts=2), Budget(daily=10), clock=clock)


def function(name):
    return pkgutil.resolve_name(f"litellm:{name}")


@pytest.mark.parametrize(("name", "model", "asked"), PRICED)
async def test_a_providers_own_api_is_charged_once(stack, provider, name, model, asked):
    provider.script(Reply(status=500), Reply(input_tokens=100, cached_tokens=40))
    # For Google's own API, litellm does not read GEMINI_API_BASE.
    address = {"api_base": f"{provider.url}/v1beta"} if model == FLASH else {}

    with stack.run("own api"):
        reply = function(name)(model=model, **asked, **address)
        is_async = hasattr(reply, "__await__")
        reply = await result(reply)
        if "stream" in asked or "stream" in name:
            assert b"Hello" in b"".join([c async for c in reply] if is_async else reply)
        record = last_call()

    assert (provider.count(), record.cost_estimated) == (2, False)
    assert (record.input_tokens, record.cached_tokens, record.output_tokens) == (100, 40, 5)
    assert settled(stack) == record.total_cost > 0


async def test_a_message_that_does_not_fit_is_not_sent(make_local_stack, provider):
    @make_local_stack(Budget(daily=0.01))
    async def ask():
        return await litellm.anthropic.messages.acreate(50_000, MESSAGES, HAIKU)

    with pytest.raises(BudgetExceededError):
        await ask()
    assert provider.count() == 0


async def test_a_message_falls_back(make_local_stack, provider):
    provider.script(Reply(status=529))

    with make_local_stack(Fallback(GPT), Retry(attempts=1)).run("fallback"):
        reply = await litellm.anthropic.messages.acreate(model=HAIKU, **ANTHROPIC)

    assert (reply["type"], reply["model"], provider.count()) == ("message", "gpt-4o", 2)


@pytest.mark.parametrize("fault", [Reply(reset=True), Reply(cut_after=1)], ids=["reset", "cut"])
async def test_a_message_whose_reply_is_lost_is_not_free(stack, provider, fault):
    provider.script(fault)

    with stack.run("lost"):
        await litellm.anthropic.messages.acreate(model=HAIKU, **ANTHROPIC)

    assert stack.budgets.status()[0].unconfirmed > 0


async def test_events_are_read_wherever_the_bytes_are_split(stack, provider):
    provider.always(Reply(text="word " * 100_000, chunks=2, output_tokens=7))

    with stack.run("long events"):
        stream = await litellm.anthropic.messages.acreate(model=HAIKU, **STREAMED)
        pieces = [each async for each in stream]

    assert not all(piece.endswith(b"\n") for piece in pieces)
    assert (stream.record.output_tokens, stream.record.cost_estimated) == (7, False)


@pytest.mark.parametrize("model", [HAIKU, GPT, FLASH])
@pytest.mark.parametrize("ending", ["end_after", "cut_after", "error_after"])
async def test_a_broken_stream_of_bytes_never_looks_complete(stack, provider, model, ending):
    provider.always(Reply(chunk_delay=0.01, **{ending: 2}))

    with stack.run("broken"):
        stream = await litellm.anthropic.messages.acreate(model=model, **STREAMED)
        with pytest.raises((StreamInterruptedError, litellm.exceptions.MidStreamFallbackError)):
            [each async for each in stream]

    assert (provider.count(), stream.record.cost_estimated) == (1, True)
    assert settled(stack) > 0


@sync_and_async
async def test_a_compaction_is_charged(stack, provider, is_async):
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    provider.always(Reply(body={"id": "r", "created_at": 1, "output": [], "usage": usage}))

    with stack.run("compaction"):
        compact = litellm.acompact_responses if is_async else litellm.compact_responses
        await result(compact("Hi", GPT))

    assert settled(stack) == Decimal("0.0035")


BATCHES = {
    "batch_completion": {"model": HAIKU, "messages": [MESSAGES] * 2},
    "batch_completion_models": {"models": [HAIKU, GPT], "messages": MESSAGES},
    "batch_completion_models_all_responses": {"models": [HAIKU, GPT], "messages": MESSAGES},
}


@pytest.mark.parametrize("name", BATCHES)
def test_the_threads_of_a_batch_inherit_the_stack(make_local_stack, provider, name):
    stack = make_local_stack(Budget(daily=100, unit="tokens", enforcement="soft"))

    stack(lambda: function(name)(**BATCHES[name]))()

    assert (provider.count(), settled(stack)) == (2, 30)
    assert "resilience" not in json.dumps([each.body for each in provider.requests])


RERANK = {"model": "cohere/rerank-v3.5", "query": "Hi", "documents": ["a", "b"]}
RANKED = {"id": "r", "results": [{"index": 1, "relevance_score": 0.5}], "meta": {}}
UNPRICED = {
    "rerank": RERANK,
    "image_edit": {"model": "openai/gpt-image-1", "image": b"image", "prompt": "A cat"},
    "speech": {"model": "elevenlabs/eleven_v3", "input": "Hi", "voice": "alloy"},
    "transcription": {"model": "deepgram/nova-3", "file": b"audio"},
    "ocr": {"model": "mistral/mistral-ocr-latest", "document": {}},
    "search": {"query": "Hi", "search_provider": "tavily"},
    "video_generation": {"prompt": "A cat"},
    "video_remix": {"video_id": "v", "prompt": "A dog"},
    "create_batch": {"completion_window": "24h", "endpoint": "/v1/responses", "input_file_id": "f"},
    "create_fine_tuning_job": {"model": "gpt-4o", "training_file": "f"},
    "create_run": {"eval_id": "e", "data_source": {}},
    "interactions.create": {"agent": "deep-research", "input": "Hi"},
    "llm_passthrough_route": {"method": "POST", "endpoint": "v1/chat", "model": "vllm/mine"},
}


@sync_and_async
@pytest.mark.parametrize("name", UNPRICED)
async def test_what_has_no_price_does_not_pass_a_hard_budget(stack, provider, name, is_async):
    module, dot, last = name.rpartition(".")

    with stack.run("unpriced"):
        send = function(f"{module}{dot}a{last}" if is_async else name)
        with pytest.raises(UnknownPriceError, match="estimate="):
            await result(send(**UNPRICED[name], api_base=provider.url, api_key="key"))

    assert provider.count() == 0


@sync_and_async
async def test_a_rerank_is_sent_as_it_was_and_charged_its_estimate(stack, provider, is_async):
    async def rerank():
        send = litellm.arerank if is_async else litellm.rerank
        return await result(send(*RERANK.values(), api_base=provider.url, api_key="key"))

    provider.script(Reply(body=RANKED), Reply(status=500), Reply(body=RANKED))
    bare = await rerank()

    reply = await stack(estimate=Usage(cost=Decimal("0.002")))(rerank)()

    assert (reply.results, settled(stack)) == (bare.results, Decimal("0.002"))
    assert [each.body for each in provider.requests] == [provider.requests[0].body] * 3


@pytest.mark.parametrize("name", ["arerank", "aanthropic_messages"])
async def test_a_routers_other_requests_are_seen(make_local_stack, provider, name):
    model, asked = (RERANK["model"], RERANK) if name == "arerank" else (HAIKU, ANTHROPIC)
    params = {"model": model, "api_base": provider.url, "api_key": "key"}
    router = litellm.Router([{"model_name": "main", "litellm_params": params}], num_retries=0)

    with make_local_stack(Budget(daily=1e-6)).run("routed"), pytest.raises(ResilienceError):
        await getattr(router, name)(**asked | {"model": "main"})

    assert provider.count() == 0


def test_a_request_that_names_no_model_is_recorded(make_local_stack, provider):
    provider.always(Reply(body={"results": []}))
    asked = UNPRICED["search"] | {"api_base": provider.url, "api_key": "key"}
    litellm.search(**asked)

    with make_local_stack().run("search"):
        litellm.search(**asked)
        record = last_call()

    assert (record.status, record.total_cost) == ("success", None)
    assert provider.requests[0].body == provider.requests[1].body


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
@pytest.mark.parametrize("model", ["openai/whisper-1", "groq/whisper-large-v3"])
def test_a_retry_sends_the_whole_file_again(make_local_stack, provider, clock, model, kind):
    provider.script(Reply(status=500), Reply(body={"text": "Hi"}))

    with make_local_stack(Retry(attempts=2), clock=clock).run("upload"):
        litellm.transcription(model, kind(b"all the audio"), api_base=provider.url, api_key="key")

    assert ["all the audio" in str(each.body) for each in provider.requests] == [True, True]
