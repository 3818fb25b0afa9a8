"""The script, the records and the server's own behaviour."""

import asyncio
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import requests
from google.genai.errors import ClientError

from resilience.testing import FakeProvider, Reply
from tests.servers import is_listening
from tests.testing.clients import MESSAGES


@pytest.fixture
def client(provider):
    with provider.openai(max_retries=0) as client:
        yield client


def say(client, model="m", **options):
    reply = client.chat.completions.create(model=model, messages=MESSAGES, **options)
    return reply if options else reply.choices[0].message.content


def test_steps_come_before_standing_replies_and_a_model_before_all(provider, client):
    provider.always(Reply(text="always for all"))
    provider.always("a", Reply(text="always for a"))
    provider.script(Reply(text="once for all"))
    provider.script("a", Reply(text="first"), Reply(text="second"))
    heard = [say(client, model) for model in "aaaab"]
    assert heard == ["first", "second", "once for all", "always for a", "always for all"]
    assert (provider.count("a"), provider.count("b"), provider.count()) == (4, 1, 5)


def test_a_step_can_be_a_function_of_the_request(provider, client):
    provider.always(lambda request: Reply(text=request.body["messages"][0]["content"].upper()))
    assert say(client) == "HI"


def test_requests_are_recorded_without_keys_in_their_repr(provider, client):
    before = time.monotonic()
    say(client)
    [request] = provider.requests
    assert (request.method, request.path) == ("POST", "/v1/chat/completions")
    assert request.body["messages"] == MESSAGES
    assert request.headers["authorization"] == "Bearer fake-key"
    assert before <= request.time <= time.monotonic()
    assert "fake-key" not in repr(request)


@pytest.mark.parametrize(("keep", "kept"), [(0, []), (2, ["b", "c"])])
def test_totals_outlast_forgotten_requests(keep, kept):
    with FakeProvider(keep=keep) as provider, provider.openai() as client:
        for model in "abc":
            say(client, model)
        assert [request.model for request in provider.requests] == kept
        assert (provider.count(), provider.billed("a")) == (3, 1)
        assert provider.billed_usage().total_tokens == 45


def test_usage_chunk_comes_only_when_asked_for(client):
    assert all(chunk.choices and not chunk.usage for chunk in say(client, stream=True))
    *_, last = say(client, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], 15)


def test_every_choice_is_billed(provider, client):
    reply = say(client, n=3)
    assert (len(reply.choices), reply.usage.completion_tokens) == (3, 15)
    assert provider.billed_usage().output_tokens == 15


def test_raw_usage_model_and_headers_pass_as_given(provider, client):
    provider.always(Reply(usage={"cost": 0.5}, model="m-2027", headers={"X-Request-Id": "mine"}))
    reply = say(client, n=1)
    assert (reply.usage.cost, reply.model, reply._request_id) == (0.5, "m-2027", "mine")


def test_raw_body_is_replayed(provider, client):
    events = 'data: {"choices": [{"index": 0, "delta": {"content": "é"}}]}\n\ndata: [DONE]\n\n'
    provider.script(Reply(body=events, content_type="text/event-stream"), Reply(body={"id": "x"}))
    assert [chunk.choices[0].delta.content for chunk in say(client, stream=True)] == ["é"]
    assert say(client, n=1).id == "x"


def test_error_inside_a_plain_200(provider, client):
    provider.always(Reply(error_after=0))
    reply = say(client, n=1)
    assert (reply.choices, reply.error["type"], provider.billed()) == (None, "server_error", 0)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings(provider, client, options):
    reply = client.embeddings.create(model="e", input=["a", "b"], dimensions=3, **options)
    assert [item.embedding for item in reply.data] == [[0.5] * 3] * 2
    assert reply.usage.prompt_tokens == provider.billed_usage("e").total_tokens == 10


def test_endpoints_that_run_no_model_are_free(provider, client):
    assert [model.id for model in client.models.list()] == ["fake-model"]
    assert provider.anthropic().messages.count_tokens(model="m", messages=MESSAGES).input_tokens
    assert (provider.count(), provider.billed()) == (2, 0)


def test_unknown_path_is_a_404_unless_scripted(provider, client):
    with pytest.raises(openai.NotFoundError, match="/v1/images/generations"):
        client.images.generate(prompt="a cat")
    provider.script(Reply(body={"created": 7}))
    assert client.images.generate(prompt="a cat").created == 7


def test_chunked_and_malformed_request_bodies(provider):
    url = f"{provider.openai_url}/chat/completions"
    assert requests.post(url, data=iter([b'{"model":', b' "m"}'])).json()["model"] == "m"
    assert requests.post(url, data=b"not json").status_code == 404


def test_openai_error_fields(provider, client):
    provider.script(Reply(status=429, error_type="insufficient_quota", retry_after=1.5))
    with pytest.raises(openai.RateLimitError) as caught:
        say(client)
    assert (caught.value.code, caught.value.type) == ("insufficient_quota",) * 2
    assert caught.value.response.headers["retry-after"] == "1.5"


def test_anthropic_error_fields(provider):
    create = provider.anthropic(max_retries=0).messages.create
    provider.script(Reply(status=429, error_code="enforced_spend_limit_reached"))
    with pytest.raises(anthropic.RateLimitError) as caught:
        create(model="m", messages=MESSAGES, max_tokens=9)
    assert caught.value.error_code == "enforced_spend_limit_reached"
    provider.script(Reply(error_after=0))
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(create(model="m", messages=MESSAGES, max_tokens=9, stream=True))
    assert (caught.value.status_code, caught.value.type) == (200, "overloaded_error")


def test_gemini_gives_its_wait_in_the_body(provider):
    provider.script(Reply(status=429, retry_after=3))
    with provider.google() as client, pytest.raises(ClientError) as caught:
        client.models.generate_content(model="m", contents="hi")
    assert caught.value.status == "RESOURCE_EXHAUSTED"
    assert caught.value.details["error"]["details"][0]["retryDelay"] == "3s"


def test_bedrock_errors_have_their_class_and_models_their_full_name(provider):
    client = provider.bedrock(retries={"total_max_attempts": 1})
    model = "arn:aws:bedrock:us-east-1:1:inference-profile/us.claude-v1:0"
    provider.script(model, Reply(status=429))
    with pytest.raises(client.exceptions.ThrottlingException):
        client.converse(modelId=model, messages=[])


def test_reply_waits_for_its_event(provider, client):
    release = threading.Event()
    provider.always(Reply(wait_for=release))
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(say, client) for _ in range(3)]
        provider.wait_for_requests(3)
        with pytest.raises(AssertionError, match="still open"):
            provider.wait_until_idle(timeout=0.1)
        assert provider.open_responses == 3
        release.set()
    assert [call.result() for call in calls] == ["Hello from the fake provider."] * 3


def test_delays_are_waited(provider, client):
    provider.always(Reply(chunks=3, delay=0.05, chunk_delay=0.05))
    started = time.monotonic()
    list(say(client, stream=True))
    assert time.monotonic() - started >= 0.15


@pytest.mark.parametrize("reply", [Reply(stall_after=1), Reply(chunk_delay=60)])
def test_a_client_that_hangs_up_is_noticed(provider, client, reply):
    provider.always(reply)
    with say(client, stream=True) as stream:
        next(stream)
        assert provider.open_responses == 1
    provider.wait_until_idle()
    assert provider.billed() == 1


async def test_many_async_calls_at_once(provider):
    async with provider.async_anthropic(max_retries=0) as client:
        create = client.messages.create
        calls = [create(model="m", messages=MESSAGES, max_tokens=9) for _ in range(50)]
        assert len({reply.id for reply in await asyncio.gather(*calls)}) == provider.billed() == 50


def test_close_ends_hung_requests_and_leaves_no_thread():
    threads = set(threading.enumerate())
    with ThreadPoolExecutor() as pool, FakeProvider() as provider:
        provider.always(Reply(hang=True))
        call = pool.submit(say, provider.openai(max_retries=0))
        provider.wait_for_requests(1)
    assert isinstance(call.exception(), openai.APIConnectionError)
    assert not is_listening(int(provider.url.rpartition(":")[2]))
    assert not [t for t in set(threading.enumerate()) - threads if t.name == "fake-provider"]


def test_a_pickled_provider_still_builds_clients(provider):
    say(pickle.loads(pickle.dumps(provider)).openai())
    assert provider.count() == 1


def test_a_step_that_raises_is_reported_to_the_caller(provider, client):
    provider.script(lambda request: request.body["missing"])
    with pytest.raises(openai.BadRequestError, match="KeyError"):
        say(client)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"delay": -1}, "delay must be 0 or more"),
        ({"delay": float("nan")}, "delay must be 0 or more"),
        ({"cut_after": 1, "end_after": 1}, "only one way"),
        ({"keep_alive": 1}, "stall_after"),
        ({"cached_tokens": 11}, "includes the cached"),
    ],
)
def test_contradictory_replies_are_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Reply(**options)


def test_steps_must_be_replies(provider):
    with pytest.raises(TypeError, match="Expected Reply"):
        provider.script("m", 503)
