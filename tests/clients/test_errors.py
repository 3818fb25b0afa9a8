"""The table of errors, with each error raised by the real library."""

import asyncio
import socket
import sqlite3
import urllib.request
from email.utils import formatdate
from time import time

import aiohttp
import httpx
import pytest
import redis
import requests
from starlette.exceptions import HTTPException

from resilience import Fallback, Retry, Target, Timeout, last_call
from resilience.clients.errors import classify
from resilience.clients.litellm_loader import load
from resilience.testing import Reply
from tests.clients.ways import GEMINI, HELLO, MESSAGES, NOVA, chat, converse, generate, message


def via_litellm(model):
    return lambda p: load().completion(model=model, messages=MESSAGES, max_retries=0)


ASK = {
    "openai": lambda p: chat(p.openai(max_retries=0), "gpt-4o", False),
    "anthropic": lambda p: message(p.anthropic(max_retries=0), "claude-haiku-4-5", False),
    "gemini": lambda p: generate(client := p.google(), GEMINI[0], False) or client,
    "bedrock": lambda p: converse(p.bedrock(retries={"total_max_attempts": 1}), NOVA[0], False),
}
THROUGH_LITELLM = {
    "openai": "openai/gpt-4o",
    "anthropic": "anthropic/claude-haiku-4-5",
    "gemini": "gemini/gemini-2.5-flash",
}


def failure_of(ask, provider, reply):
    provider.always(reply)
    with pytest.raises(Exception) as caught:
        ask(provider)
    return classify(caught.value)


def error(status, /, **details):
    return Reply(status=status, body={"type": "error", "error": {"message": "No.", **details}})


def gemini_quota(quota):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "3.5s"}]
    return error(429, code=429, status="RESOURCE_EXHAUSTED", details=details)


def aws(status, code, text="No."):
    return Reply(status=status, body={"message": text}, headers={"x-amzn-errortype": code})


OVER_WINDOW = "The input exceeds the maximum number of tokens"
TABLE = [
    *[("openai", error(status), kind) for status, kind in [
        (400, "invalid"), (401, "auth"), (402, "billing"), (403, "auth"), (404, "not_found"),
        (408, "timeout"), (409, "conflict"), (413, "invalid"), (422, "invalid"),
        (429, "rate_limit"), (502, "server"),
    ]],
    ("openai", error(429, type="insufficient_quota"), "billing"),
    ("openai", error(429, code="project_spend_limit_exceeded"), "billing"),
    ("openai", error(429, code="rate_limit_exceeded", message="Request too large"), "too_large"),
    ("openai", error(400, code="context_length_exceeded"), "context_length"),
    ("openai", error(400, code="content_filter"), "content_filter"),
    ("openai", Reply(status=503, body="<html>", content_type="text/html"), "server"),
    ("anthropic", error(529, type="overloaded_error"), "server"),
    ("anthropic", error(413, type="request_too_large"), "invalid"),
    ("anthropic", error(429, type="rate_limit_error"), "rate_limit"),
    ("anthropic", error(429, details={"error_code": "enforced_spend_limit_reached"}), "billing"),
    ("anthropic", error(400, message="Your credit balance is too low to go on"), "billing"),
    ("anthropic", error(400, message="You reached your specified API usage limits"), "billing"),
    ("anthropic", error(400, message="prompt is too long: 300000 tokens"), "context_length"),
    ("gemini", gemini_quota("RequestsPerMinute"), "rate_limit"),
    ("gemini", gemini_quota("RequestsPerDayPerProject"), "daily_quota"),
    ("gemini", error(400, code=400, details=[{"reason": "API_KEY_INVALID"}]), "auth"),
    ("gemini", error(400, code=400, message=OVER_WINDOW), "context_length"),
    ("gemini", error(503, code=503, status="UNAVAILABLE"), "server"),
    ("bedrock", aws(429, "ThrottlingException"), "rate_limit"),
    ("bedrock", aws(429, "ModelNotReadyException"), "server"),
    ("bedrock", aws(400, "ServiceQuotaExceededException"), "quota"),
    ("bedrock", aws(424, "ModelErrorException"), "server"),
    ("bedrock", aws(408, "ModelTimeoutException"), "timeout"),
    ("bedrock", aws(400, "ValidationException", "Input is too long"), "context_length"),
    ("bedrock", aws(400, "ValidationException"), "invalid"),
]  # fmt: skip


@pytest.mark.parametrize(("sdk", "reply", "kind"), TABLE, ids=lambda v: getattr(v, "status", v))
def test_the_table(provider, sdk, reply, kind):
    asks = [ASK[sdk], *([via_litellm(THROUGH_LITELLM[sdk])] if sdk in THROUGH_LITELLM else [])]
    for ask in asks:
        failure = failure_of(ask, provider, reply)
        assert (failure.kind, failure.status) == (kind, reply.status)
        assert failure.maybe_billed == (reply.status == 408)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after": "2.5"}, 2.5),
        ({"x-amz-retry-after": "250"}, 0.25),
        *[({"retry-after": bad}, None) for bad in ("nan", "inf", "-3", "soon")],
    ],
)
def test_retry_hints(provider, headers, seconds):
    assert (
        failure_of(ASK["openai"], provider, Reply(status=429, headers=headers)).retry_after
        == seconds
    )


def test_a_hint_may_be_a_date_or_in_the_body(provider):
    dated = Reply(status=429, headers={"retry-after": formatdate(time() + 100, usegmt=True)})
    assert 90 < failure_of(ASK["openai"], provider, dated).retry_after <= 100
    assert failure_of(ASK["gemini"], provider, gemini_quota("PerMinute")).retry_after == 3.5


def test_the_providers_word_on_retrying_and_the_sdks_own_retries_are_noted(provider):
    refusal = Reply(status=500, headers={"x-should-retry": "false"})
    assert failure_of(ASK["openai"], provider, refusal).should_retry is False
    hurried = Reply(status=500, headers={"retry-after-ms": "1"})
    assert failure_of(lambda p: chat(p.openai(), "m", False), provider, hurried).requests == 3


def test_a_code_is_never_free_text(provider):
    leak = error(400, code="sk-proj-abc123", type="Key sk-abc is wrong")
    assert failure_of(ASK["openai"], provider, leak).code is None


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"type": "overloaded_error"}, "server"),
        ({"type": "invalid_request_error"}, "invalid"),
        ({"code": "rate_limit_exceeded"}, "rate_limit"),
        ({"code": "invalid_prompt"}, "invalid"),
        ({"code": 402, "message": "Pay"}, "billing"),
        ({"code": "throttlingException"}, "rate_limit"),
        ({"message": ["odd"], "details": 3, "code": {}}, "server"),
    ],
)
def test_errors_inside_a_success(body, kind):
    assert classify(body).kind == kind


async def with_aiohttp(url):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=0.1)) as session:
        await session.post(url, json={"model": "m"}, raise_for_status=True)


HTTP = {
    "requests": lambda url: requests.post(url, json={"model": "m"}, timeout=0.1).raise_for_status(),
    "httpx": lambda url: httpx.post(url, json={"model": "m"}, timeout=0.1).raise_for_status(),
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
    "urllib": lambda url: urllib.request.urlopen(url, b'{"model": "m"}', timeout=0.1),
}


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def unknown_host(monkeypatch):
    look_up = socket.getaddrinfo

    def failing(host, *args, **kwargs):
        if host in ("gone.invalid", b"gone.invalid"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", failing)
    return "http://gone.invalid"


@pytest.mark.parametrize("library", HTTP)
def test_plain_http_libraries(provider, closed_port, unknown_host, library):
    def outcome(reply, server=provider.url):
        failure = failure_of(
            lambda _: HTTP[library](f"{server}/v1/chat/completions"), provider, reply
        )
        return failure.kind, failure.maybe_billed, failure.retry_after

    assert outcome(Reply(status=429, retry_after=4)) == ("rate_limit", False, 4)
    assert outcome(Reply(status=503)) == ("server", False, None)
    assert outcome(Reply(status=400)) == ("invalid", False, None)
    assert outcome(Reply(hang=True)) == ("timeout", True, None)
    assert outcome(Reply(reset=True)) == ("connection", True, None)
    assert outcome(Reply(), closed_port) == ("connection", False, None)
    assert outcome(Reply(), unknown_host) == ("connection", False, None)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_each_network_fault_falls_back(provider, closed_port, unknown_host, make_stack, sdk):
    connect, ask = getattr(provider, sdk), {"openai": chat, "anthropic": message}[sdk]
    stack = make_stack(Fallback(Target("gpt-4o-mini", client=connect())), Retry(attempts=1))
    for options, reply, kind, is_free in [
        ({"base_url": closed_port}, Reply(), "connection", True),
        ({"base_url": unknown_host}, Reply(), "connection", True),
        ({}, Reply(reset=True), "connection", False),
        ({"timeout": 0.1}, Reply(hang=True), "timeout", False),
    ]:
        provider.always("gpt-4o", reply)
        assert HELLO in repr(ask(stack.wrap(connect(**options)), "gpt-4o", False))
        first = last_call().attempts[0]
        assert (first.error_kind, first.cost == 0) == (kind, is_free)


@pytest.mark.parametrize("sdk", ["openai", "bedrock"])
def test_a_trickle_does_not_outlast_the_deadline(provider, make_local_stack, sdk):
    client = make_local_stack(Timeout(total=0.3)).wrap(getattr(provider, sdk)())
    provider.always(Reply(stall_after=0, keep_alive=0.02))
    began = time()

    with pytest.raises(TimeoutError):
        {"openai": chat, "bedrock": converse}[sdk](client, "gpt-4o", False)

    assert time() - began < 2


def raised_from(outer, cause):
    outer.__cause__ = cause
    return outer


def raised_during(outer, handled):
    outer.__context__ = handled
    return outer


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ConnectionError(), "connection"),
        (TimeoutError(), "timeout"),
        (raised_from(RuntimeError(), TimeoutError()), "timeout"),
        (raised_during(KeyError(), TimeoutError()), "invalid"),
        (ValueError(), "invalid"),
        (FileNotFoundError(), "invalid"),
        (redis.ConnectionError(), "invalid"),
        (sqlite3.OperationalError(), "invalid"),
        (HTTPException(503), "invalid"),
    ],
)
def test_errors_that_are_no_providers(error, kind):
    assert classify(error).kind == kind
