import json
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import MagicMock

import httpx
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from budgets.usage import Usage
from resilience.clients.formats.anthropic_messages import MESSAGES
from resilience.clients.formats.bedrock_converse import CONVERSE
from resilience.clients.formats.detect import ANY, read_any
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.gemini import GEMINI
from resilience.clients.formats.openai_chat import CHAT, COMPLETIONS
from resilience.clients.formats.openai_responses import RESPONSES
from resilience.core.format import CONTENT, HIDDEN, METADATA, Reading
from resilience.testing import Reply, ToolCall

HI = [{"role": "user", "content": "hi"}]
REPLY = Reply(text="one two", input_tokens=100, cached_tokens=60, output_tokens=7)
USED = Usage(100, 7, cached_tokens=60)
STREAMED = (CHAT, RESPONSES, MESSAGES, GEMINI, CONVERSE, ANY)


def ask_litellm(provider, model, stream):
    import litellm

    request = {"model": model, "messages": HI, "stream": stream}
    return litellm.completion(**(CHAT.for_stream(request, "") if stream else request))


def ask_chat(provider, stream):
    request = {"model": "m", "messages": HI, "stream": stream}
    return provider.openai().chat.completions.create(**CHAT.for_stream(request, ""))


def ask_bedrock(provider, stream):
    client = provider.bedrock()
    request = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "hi"}]}]}
    return client.converse_stream(**request)["stream"] if stream else client.converse(**request)


def ask_gemini(provider, stream):
    provider.client = client = provider.google()  # it closes when it is collected
    call = client.models.generate_content_stream if stream else client.models.generate_content
    return call(model="m", contents="hi")


CLIENTS = {
    "chat": (CHAT, ask_chat),
    "responses": (
        RESPONSES,
        lambda p, stream: p.openai().responses.create(model="m", stream=stream),
    ),
    "messages": (
        MESSAGES,
        lambda p, stream: p.anthropic().messages.create(
            model="m", messages=HI, max_tokens=99, stream=stream
        ),
    ),
    "gemini": (GEMINI, ask_gemini),
    "converse": (CONVERSE, ask_bedrock),
    "litellm-openai": (CHAT, lambda p, stream: ask_litellm(p, "gpt-4o", stream)),
    "litellm-anthropic": (CHAT, lambda p, stream: ask_litellm(p, "claude-sonnet-4-6", stream)),
}
each_client = pytest.mark.parametrize(("wire", "ask"), CLIENTS.values(), ids=CLIENTS)


def fed(wire, chunks, request=None):
    reader = wire.reader(request or {})
    return reader, [reader.feed(chunk) for chunk in chunks]


@each_client
def test_a_reply_is_read(provider, wire, ask):
    provider.always(REPLY)
    reply = ask(provider, False)
    for reading in (wire.read(reply), read_any(reply)):
        assert (reading.usage, reading.finish_reason, reading.error) == (USED, "stop", None)


@each_client
def test_a_stream_is_read_and_a_short_one_is_not_whole(provider, wire, ask):
    provider.always(REPLY)
    chunks = list(ask(provider, True))
    for each in (wire, ANY):
        reader, kinds = fed(each, chunks)
        assert (reader.usage, reader.finish_reason, reader.output_bytes) == (USED, "stop", 7)
        assert reader.ended
        assert reader.usage_is_final
        assert kinds.count(CONTENT) == 2
        assert kinds.count(HIDDEN) == (each is CHAT)
        short, _ = fed(each, chunks[: kinds.index(CONTENT) + 1])
        assert not short.ended
        assert not short.usage_is_final


@each_client
def test_tool_calls_and_cut_replies_are_told(provider, wire, ask):
    provider.always(Reply(tool_calls=[ToolCall("look_up", {"city": "Oslo"})]))
    reader, kinds = fed(wire, ask(provider, True))
    assert CONTENT in kinds
    for reading in (reader, wire.read(ask(provider, False))):
        assert (reading.finish_reason, reading.tool_calls) == ("tool_calls", ("look_up",))
    provider.always(Reply(finish_reason="length"))
    assert wire.read(ask(provider, False)).finish_reason == "length"
    assert fed(wire, ask(provider, True))[0].finish_reason == "length"


@each_client
def test_streams_that_one_generator_yields_add_up(provider, wire, ask):
    provider.always(REPLY)
    reader, _ = fed(ANY, [*ask(provider, True), "and", *ask(provider, True)])
    assert (reader.usage, reader.ended) == (USED + USED, True)


def test_the_request_id_is_the_providers(provider):
    provider.always(Reply(headers={"x-request-id": "req_1"}))
    assert CHAT.read(ask_chat(provider, False)).request_id == "req_1"


def test_usage_that_the_caller_asked_for_is_not_hidden(provider):
    request = {"stream_options": {"include_usage": True}}
    assert CHAT.for_stream(request, "openai") is request
    assert HIDDEN not in fed(CHAT, ask_chat(provider, True), request)[1]


def test_a_stream_ends_when_all_its_choices_have():
    chunks = [
        {"choices": [{"index": n, "finish_reason": why}]}
        for n, why in enumerate(["length", "stop"])
    ]
    assert not fed(CHAT, chunks[:1], {"n": 2})[0].ended
    reader, _ = fed(CHAT, chunks, {"n": 2})
    assert (reader.ended, reader.finish_reason) == (True, "length")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_legacy_completions(provider):
    request = COMPLETIONS.for_stream({"model": "m", "prompt": "hi", "stream": True}, "")
    reader, kinds = fed(COMPLETIONS, provider.openai().completions.create(**request))
    assert (reader.usage, reader.ended, kinds.count(CONTENT)) == (Usage(10, 5), True, 5)


def test_running_totals_are_not_summed():
    start = {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 25, "output_tokens": 1}},
    }
    last = {"type": "message_delta", "usage": {"input_tokens": 0, "output_tokens": 15}}
    assert fed(MESSAGES, [start, last])[0].usage == Usage(25, 15)
    first = {"usageMetadata": {"promptTokenCount": 25, "candidatesTokenCount": 1}}
    last = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"candidatesTokenCount": 15}}
    assert fed(GEMINI, [first, last])[0].usage == Usage(25, 15)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"total_tokens": 135}, Usage(100, 35, reasoning_tokens=25)),
        ({"prompt_cache_hit_tokens": 64}, Usage(100, 10, 64)),
        ({"cache_creation_input_tokens": 500, "total_tokens": 610}, Usage(600, 10, 0, 500)),
        ({"cost": 0.0021}, Usage(100, 10, cost=Decimal("0.0021"))),
        ({"cost": {"total_cost": 0.5}}, Usage(100, 10, cost=Decimal("0.5"))),
        ({"cost_in_usd_ticks": 10**9}, Usage(100, 10, cost=Decimal("0.1"))),
        (
            {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            Usage(100, 10, cost=Decimal("2.1")),
        ),
        ({"cost": -1}, Usage(100, 10)),
        ({"cost": 0}, Usage(100, 10)),
        ({"prompt_tokens": 100.0}, Usage(100, 10)),
        ({"prompt_tokens": -1}, None),
        ({"prompt_tokens": 10**15}, None),
        ({"prompt_tokens": True}, None),
        ({"completion_tokens": None}, None),
        ({"completion_tokens": float("nan")}, None),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens_details": {"cached_tokens": 101}}, None),
    ],
)
def test_dialects_and_absurdities_of_chat_usage(more, expected):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, **more}
    reading = CHAT.read({"choices": [{"message": {"content": "x" * 500}}], "usage": usage})
    assert reading.usage == expected
    assert expected or reading.output_bytes >= 500


def test_gemini_counts_that_miss_some_output_are_not_final():
    said = {"candidates": [{"content": {"parts": [{"text": "hi"}]}}]}
    counted = {**said, "usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 1}}
    end = {"candidates": [{"finishReason": "STOP"}]}
    assert fed(GEMINI, [counted, end])[0].usage_is_final
    assert not fed(GEMINI, [counted, said, end])[0].usage_is_final
    assert GEMINI.read({**said, "usageMetadata": {"promptTokenCount": 5}}).usage is None


def test_provider_side_tools_are_counted():
    used = {"input_tokens": 5, "output_tokens": 9}
    actions = [{"type": "web_search_call", "action": {"type": t}} for t in ("search", "open_page")]
    reply = {"usage": used, "output": [*actions, {"type": "file_search_call"}]}
    usage = RESPONSES.read({**reply, "tool_usage": {"image_gen": used}}).usage
    assert (usage.web_searches, usage.file_searches) == (1, 1)
    assert usage.extras == (("gpt-image-1", Usage(5, 9, output_image_tokens=9)),)
    steps = [{"type": "message", **used}, {"type": "advisor_message", "model": "opus", **used}]
    usage = MESSAGES.read({"usage": {**used, "iterations": steps}}).usage
    assert usage == Usage(5, 9, extras=(("opus", Usage(5, 9)),))
    searched = {"groundingMetadata": {"webSearchQueries": ["a", "b"]}, "finishReason": "STOP"}
    reply = {"candidates": [searched], "usageMetadata": {"promptTokenCount": 5}}
    for model, searches in (("gemini-2.5-flash", 1), ("gemini-3-flash", 2)):
        assert GEMINI.read({**reply, "modelVersion": model}).usage.web_searches == searches


def test_errors_inside_a_200_are_found():
    error = {"message": "overloaded"}
    for wire, reply in (
        (CHAT, {"error": error}),
        (CHAT, {"choices": [{"finish_reason": "error", "error": error}]}),
        (RESPONSES, {"status": "failed", "error": error}),
        (MESSAGES, {"type": "error", "error": error}),
        (ANY, httpx.Response(200, json={"error": error})),
    ):
        assert wire.read(reply).error == error
    for wire, event in (
        (RESPONSES, {"type": "error", **error}),
        (RESPONSES, {"type": "response.failed", "response": {"error": error}}),
        (GEMINI, {"error": error}),
        (CONVERSE, {"throttlingException": error}),
    ):
        assert fed(wire, [event])[0].error["message"] == "overloaded"


def test_raw_replies_are_read(provider):
    provider.always(REPLY)
    url, request = f"{provider.url}/v1/chat/completions", {"model": "m", "messages": HI}
    response = httpx.post(url, json=request)
    stream = httpx.post(url, json=CHAT.for_stream({**request, "stream": True}, ""))
    for raw in (
        response,
        requests.post(url, json=request),
        response.text,
        response.content,
        stream,
    ):
        assert read_any(raw).usage == USED
    assert read_any(response.json()["usage"]).usage == USED
    assert (
        read_any(json.loads(response.text, object_hook=lambda d: SimpleNamespace(**d))).usage
        == USED
    )
    with requests.post(url, json=request, stream=True) as unread:
        assert read_any(unread).usage is None
        assert unread.raw.read()


def test_langchain_messages_are_read(provider):
    provider.always(REPLY)
    gpt, claude = ChatOpenAI(model="m", stream_usage=True), ChatAnthropic(model="m", max_tokens=99)
    streamed, _ = fed(ANY, gpt.stream("hi"))
    assert streamed.usage_is_final
    for reading in (read_any(gpt.invoke("hi")), read_any(claude.invoke("hi")), streamed):
        assert (reading.usage, reading.model, reading.finish_reason) == (USED, "m", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_openrouters_cost_comes_through_litellm(provider, monkeypatch, stream):
    monkeypatch.setenv("OPENROUTER_API_BASE", f"{provider.url}/v1")
    monkeypatch.setenv("OPENROUTER_API_KEY", "k")
    counts = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    provider.always(Reply(usage={**counts, "cost": 0.25, "is_byok": False}))
    reply = ask_litellm(provider, "openrouter/openai/gpt-4o", stream)
    reading = fed(CHAT, reply)[0] if stream else CHAT.read(reply)
    assert reading.usage == Usage(9, 1, cost=Decimal("0.25"))


@pytest.mark.parametrize(
    "value",
    ["hello", '{"error": "token"}', b"\xff", None, 3, [1], {"error": "mine"}, {"choices": ["a"]}],
)
def test_other_results_say_nothing(value):
    assert read_any(value) == Reading()


def test_a_generator_of_anything_else_is_whole():
    reader, kinds = fed(ANY, ["é", {"step": 1}, 3, MagicMock()])
    assert (reader.ended, reader.usage, kinds[:3]) == (True, None, [CONTENT] * 3)


def test_unknown_events_are_metadata():
    for wire in STREAMED[:-1]:
        assert fed(wire, [{"type": "response.novelty.delta", "delta": "x"}])[1] == [METADATA]


KEYS = (
    "type usage choices delta message content tool_calls function name finish_reason error output "
    "model response item status action candidates parts text usageMetadata promptTokenCount "
    "input_tokens output_tokens prompt_tokens completion_tokens iterations metadata messageStop "
    "contentBlockDelta finishReason functionCall args x_groq service_tier cost"
)
WORDS = "error stop message_start message_delta content_block_delta response.completed x_call"
odd_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS.split()),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=25,
)


@settings(max_examples=200)
@given(odd_values)
def test_nothing_that_a_server_sends_raises(value):
    for wire in (*STREAMED, EMBEDDINGS):
        usage = wire.read(value).usage
        assert usage is None or usage.input_tokens >= 0
    for wire in STREAMED:
        assert set(fed(wire, [value, value])[1]) <= {METADATA, CONTENT, HIDDEN}
