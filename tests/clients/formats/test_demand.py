import base64
import copy

import anthropic
import openai
import pytest
from google.genai import types as google
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel, Field

from resilience.clients.formats.anthropic_messages import MESSAGES
from resilience.clients.formats.bedrock_converse import CONVERSE
from resilience.clients.formats.detect import ANY
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.gemini import GEMINI
from resilience.clients.formats.openai_chat import CHAT, COMPLETIONS
from resilience.clients.formats.openai_responses import RESPONSES

BLOB = b"x" * 1_000_000
BASE64 = base64.b64encode(BLOB).decode()
HI = [{"role": "user", "content": "hi"}]


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def demand(wire, model="gpt-4o", **request):
    return wire.demand(request, "", model)


def places_for(text):
    call = {"type": "tool_use", "name": "f", "input": {text: {"type": "image"}}}
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    return [
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
        (CHAT, {"messages": ({"role": "user", "content": text, "name": "n"},)}),
        (CHAT, {"messages": said({"type": "text", "text": text})}),
        (CHAT, {"messages": [ChatCompletionMessage(role="assistant", content=text)]}),
        (CHAT, {"messages": HI, "tools": [tool]}),
        (CHAT, {"messages": HI, "response_format": {"json_schema": {"description": text}}}),
        (COMPLETIONS, {"prompt": [text]}),
        (EMBEDDINGS, {"input": text}),
        (RESPONSES, {"instructions": text}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": text}]}),
        (MESSAGES, {"system": text}),
        (MESSAGES, {"messages": said(call)}),
        (
            MESSAGES,
            {"messages": said({"type": "document", "source": {"type": "text", "data": text}})},
        ),
        (GEMINI, {"contents": [google.Part(text=text)]}),
        (GEMINI, {"config": google.GenerateContentConfig(system_instruction=text)}),
        (GEMINI, {"systemInstruction": {"parts": [{"text": text}]}}),
        (CONVERSE, {"messages": said({"text": text})}),
        (
            CONVERSE,
            {"messages": said({"document": {"format": "txt", "source": {"bytes": text.encode()}}})},
        ),
        (ANY, {"prompt": text}),
        (ANY, {"input": {"document": {"body": text}}}),
    ]


@settings(max_examples=20)
@given(st.text(min_size=1), st.sampled_from([1, 3000]))
def test_every_byte_counts_wherever_it_stands(text, times):
    text *= times
    for wire, request in places_for(text):
        found = demand(wire, **request)
        assert len(text.encode()) <= found.most.input_tokens < len(text.encode()) + 1000, request
        assert 0 < found.likely_input <= found.most.input_tokens
        assert not found.open_ended


def test_sentinels_and_broken_text_are_sized():
    request = {"messages": [{"role": "user", "content": "\ud800", "name": openai.omit}]}
    unset = dict.fromkeys(("tools", "max_tokens", "n", "service_tier"), openai.NOT_GIVEN)
    found = demand(CHAT, **request, **unset, web_search_options=openai.omit)
    assert (found.cap, found.choices, found.open_ended) == (None, 1, False)
    assert not demand(MESSAGES, messages=HI, system=anthropic.omit, tools=anthropic.omit).open_ended


def test_a_pydantic_class_counts_as_its_schema():
    class Answer(BaseModel):
        text: str = Field(description="d" * 5000)

    assert demand(CHAT, messages=HI, response_format=Answer).most.input_tokens > 5000
    assert demand(GEMINI, config={"response_schema": list[Answer]}).most.input_tokens > 5000


def test_a_generator_is_left_unread():
    messages = iter(HI)
    assert demand(CHAT, messages=messages).open_ended
    assert list(messages) == HI


def test_endless_nesting_is_refused():
    loop = []
    loop.append({"content": loop})
    for request in ({"messages": loop}, {"tools": loop}):
        with pytest.raises(ValueError, match="200 levels"):
            demand(CHAT, **request)


@pytest.mark.parametrize(
    ("wire", "request_"),
    [
        (
            CHAT,
            {
                "messages": said(
                    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}
                )
            },
        ),
        (
            RESPONSES,
            {
                "input": said(
                    {"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"}
                )
            },
        ),
        (
            MESSAGES,
            {"messages": said({"type": "image", "source": {"type": "base64", "data": BASE64}})},
        ),
        (GEMINI, {"contents": [google.Part.from_bytes(data=BLOB, mime_type="image/png")]}),
        (
            GEMINI,
            {"contents": [{"parts": [{"inlineData": {"data": BASE64, "mimeType": "image/png"}}]}]},
        ),
        (CONVERSE, {"messages": said({"image": {"format": "png", "source": {"bytes": BLOB}}})}),
    ],
)
def test_an_image_counts_as_what_it_costs(wire, request_):
    found = demand(wire, **request_)
    assert 1445 <= found.most.input_tokens < 2000
    assert not found.open_ended
    assert demand(wire, "gpt-4o-mini", **request_).most.input_tokens >= 48_169


def test_audio_counts_by_its_length_and_at_its_rate():
    audio = {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}}
    found = demand(CHAT, messages=said(audio), modalities=["text", "audio"])
    assert 1250 <= found.most.input_tokens < 2000
    assert found.most.input_audio_tokens
    assert found.most.output_audio_tokens
    assert not found.open_ended


def test_a_pdf_counts_by_its_pages():
    def held(pdf):
        data = f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}"
        return demand(RESPONSES, input=said({"type": "input_file", "file_data": data}))

    three_pages = b"%PDF-1.4 /Type /Pages" + b" /Type/Page " * 3 + BLOB
    assert 9000 < held(three_pages).most.input_tokens < 25_000
    assert not held(three_pages).open_ended
    assert held(three_pages + b"/Type/ObjStm").open_ended


@pytest.mark.parametrize(
    ("wire", "request_"),
    [
        (CHAT, {"messages": said({"type": "file", "file": {"file_id": "f"}})}),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}),
        (CHAT, {"web_search_options": {}}),
        (CHAT, {"tools": [{"googleSearch": {}}]}),
        (RESPONSES, {"previous_response_id": "r"}),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "i"}]}),
        (RESPONSES, {"input": said({"type": "input_file", "file_url": "https://a.example/a.pdf"})}),
        (RESPONSES, {"tools": [{"type": "a_tool_of_next_year"}]}),
        (MESSAGES, {"mcp_servers": [{"url": "https://a.example"}]}),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        (GEMINI, {"config": {"tools": [google.Tool(code_execution={})]}}),
        (GEMINI, {"config": {"tools": [len]}}),
        (GEMINI, {"config": {"cached_content": "c"}}),
        (GEMINI, {"contents": [google.File(uri="files/a", mime_type="video/mp4")]}),
        (
            CONVERSE,
            {
                "messages": said(
                    {"video": {"format": "mp4", "source": {"s3Location": {"uri": "s3://a"}}}}
                )
            },
        ),
        (CONVERSE, {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}),
        (ANY, {"question": "why?"}),
    ],
)
def test_what_the_request_does_not_determine_is_open_ended(wire, request_):
    assert demand(wire, **request_).open_ended


def test_fees_and_dearer_rates_are_named():
    marked = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
    options = {"tools": [search], "speed": "fast", "inference_geo": "us"}
    most = demand(MESSAGES, "claude-opus-5", system=[marked], **options).most
    assert (most.web_searches, most.service_tier, most.region) == (3, "fast", "us")
    assert most.long_cache_write_tokens
    assert not demand(MESSAGES, "claude-opus-5", messages=HI).most.cache_write_tokens
    assert demand(CHAT, "gpt-6.2-sol", messages=HI).most.cache_write_tokens
    assert demand(CHAT, service_tier="flex").most.service_tier is None
    assert demand(CHAT, models=["openai/o3"]).most.extras[0][0] == "openai/o3"


@pytest.mark.parametrize(
    ("wire", "request_", "cap", "choices"),
    [
        (CHAT, {"max_tokens": 5, "n": 3}, 5, 3),
        (CHAT, {"max_tokens": -1}, None, 1),
        (COMPLETIONS, {"prompt": ["a", "b"], "best_of": 3}, 16, 6),
        (COMPLETIONS, {"prompt": [1, 2, 3], "max_tokens": None}, None, 1),
        (EMBEDDINGS, {"input": ["a", "b"]}, 0, 1),
        (GEMINI, {"generationConfig": {"maxOutputTokens": 5, "candidateCount": 2}}, 5, 2),
        (ANY, {"max_output_tokens": 5, "n": 2}, 5, 2),
    ],
)
def test_caps_and_choices(wire, request_, cap, choices):
    found = demand(wire, **request_)
    assert (found.cap, found.choices) == (cap, choices)


@pytest.mark.parametrize(
    ("wire", "request_"),
    [
        (CHAT, {"max_tokens": None}),
        (COMPLETIONS, {"max_tokens": None}),
        (RESPONSES, {}),
        (MESSAGES, {}),
        (GEMINI, {"model": "m", "config": None}),
        (GEMINI, {"model": "m", "config": google.GenerateContentConfig(seed=1)}),
        (GEMINI, {"generationConfig": {"seed": 1}}),
        (CONVERSE, {"inferenceConfig": {"topP": 1}}),
        (ANY, {"max_tokens": None}),
    ],
)
def test_a_cap_is_added_to_a_copy(wire, request_):
    before = copy.deepcopy(request_)
    assert demand(wire, **wire.with_cap(request_, 77, "openai")).cap == 77
    assert request_ == before


def test_the_cap_has_the_name_that_the_server_knows():
    assert "max_completion_tokens" in CHAT.with_cap({"model": "prod"}, 1, "azure")
    assert "max_completion_tokens" in CHAT.with_cap({"model": "o3"}, 1, "gateway.internal")
    assert "max_tokens" in CHAT.with_cap({"model": "deepseek-chat"}, 1, "deepseek")
    assert ANY.with_cap({"prompt": "hi"}, 1, "") is None
