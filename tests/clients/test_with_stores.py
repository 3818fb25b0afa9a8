"""What a client's faults do to breakers, budgets and records, on each kind of store."""

import asyncio
import time

import anthropic
import openai
import pytest

from resilience import (
    Breaker,
    Budget,
    CircuitOpenError,
    DeadlineExceededError,
    Fallback,
    Retry,
    StreamInterruptedError,
    Target,
    Timeout,
    last_call,
)
from resilience.testing import Reply
from tests.clients.test_sdk_surface import CHAT, CLAUDE, settled
from tests.clients.ways import HELLO, chat_text


def test_cumulative_usage_is_not_summed(make_stack, provider):
    stack = make_stack(Budget(daily=1))
    provider.always(Reply(input_tokens=25, output_tokens=15))

    events = list(stack.wrap(provider.anthropic()).messages.create(**CLAUDE, stream=True))

    assert events[0].message.usage.output_tokens == 1
    assert (last_call().input_tokens, last_call().output_tokens) == (25, 15)
    assert str(settled(stack)) == "0.0003"


@pytest.mark.parametrize("how", ["close", "cancel", "drop"])
async def test_an_abandoned_stream_settles_once(make_stack, provider, how):
    records = []
    stack = make_stack(Budget(daily=1), sinks=[records.append])
    provider.always(Reply(chunks=100, stall_after=5))
    stream = await stack.wrap(provider.async_openai()).chat.completions.create(**CHAT, stream=True)
    for _ in range(6):
        await anext(stream)

    if how == "cancel":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.02)
    if how != "drop":
        await stream.close()
    del stream

    stack.flush()
    (record,) = records
    assert (record.cost_estimated, record.input_tokens > 0, record.output_tokens >= 5) == (
        True,
    ) * 3
    assert settled(stack) == record.total_cost


def test_the_caller_sees_one_start_and_no_text_twice(make_stack, provider, clock):
    stack = make_stack(Fallback("claude-haiku-4-5"), Retry(attempts=2), clock=clock)
    client = stack.wrap(provider.anthropic())
    provider.script(Reply(cut_after=0), Reply(), Reply(error_after=3, status=529))

    kinds = [event.type for event in client.messages.create(**CLAUDE, stream=True)]
    seen = []
    with pytest.raises(anthropic.APIStatusError):
        seen.extend(event.type for event in client.messages.create(**CLAUDE, stream=True))

    assert (kinds.count("message_start"), seen.count("content_block_delta")) == (1, 3)
    assert (provider.count(), provider.count("claude-haiku-4-5")) == (3, 0)


def test_only_the_providers_fault_in_a_stream_counts(make_stack, provider, clock):
    client = make_stack(Retry(attempts=3), Breaker(errors=1), clock=clock).wrap(
        provider.anthropic()
    )
    provider.script(Reply(error_after=0, status=400), Reply(error_after=0, status=529))

    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        client.messages.create(**CLAUDE, stream=True)
    assert len(last_call().attempts) == 1
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        client.messages.create(**CLAUDE, stream=True)
    with pytest.raises(CircuitOpenError):
        client.messages.create(**CLAUDE, stream=True)

    assert provider.count() == 2


def test_a_silently_truncated_stream_fails(make_stack, provider):
    provider.always(Reply(chunks=60, end_after=40))
    stream = (
        make_stack(Budget(daily=1))
        .wrap(provider.openai())
        .chat.completions.create(**CHAT, stream=True)
    )
    seen = []

    with pytest.raises(StreamInterruptedError):
        seen.extend(filter(None, map(chat_text, stream)))

    assert (len(seen), stream.record.attempts[0].succeeded) == (40, False)


def test_idle_ends_a_stall_but_not_a_slow_stream(make_stack, provider):
    client = make_stack(Timeout(idle=0.3)).wrap(provider.openai())
    provider.script(Reply(chunks=10, chunk_delay=0.05), Reply(stall_after=1))

    assert len(list(client.chat.completions.create(**CHAT, stream=True))) > 10
    began = time.monotonic()
    with pytest.raises(DeadlineExceededError):
        list(client.chat.completions.create(**CHAT, stream=True))

    assert 0.29 < time.monotonic() - began < 2
    provider.wait_until_idle()


def test_three_attempts_are_three_requests(make_stack, provider, clock):
    provider.always(Reply(status=500))

    with pytest.raises(openai.InternalServerError):
        make_stack(Retry(attempts=3), clock=clock).wrap(provider.openai()).chat.completions.create(
            **CHAT
        )

    assert provider.count() == len(last_call().attempts) == 3


@pytest.mark.parametrize(
    "broke",
    [
        Reply(status=429, error_type="insufficient_quota"),
        Reply(status=400, error_message="Your credit balance is too low."),
    ],
)
def test_no_credit_means_the_fallback_at_once(make_stack, provider, clock, broke):
    other_account = Target("gpt-4o", client=provider.openai(api_key="other"))
    client = make_stack(Fallback(other_account), Retry(attempts=3), clock=clock).wrap(
        provider.openai()
    )
    provider.script(broke)

    assert chat_text(client.chat.completions.create(**CHAT)) == HELLO

    assert (provider.count(), clock.sleeps, last_call().fallback_reason) == (2, [], "price_limit")


def test_the_last_error_lists_every_attempt(make_stack, provider):
    stack = make_stack(Fallback("gpt-4o-mini", "gpt-4.1"), Retry(attempts=1))
    provider.script(Reply(status=429), Reply(status=500), Reply(hang=True))

    with pytest.raises(openai.APITimeoutError) as caught:
        stack.wrap(provider.openai(timeout=0.2)).chat.completions.create(**CHAT)

    expected = [
        ("gpt-4o", "RateLimitError"),
        ("gpt-4o-mini", "InternalServerError"),
        ("gpt-4.1", "APITimeoutError"),
    ]
    assert [(each.model, each.error_class) for each in last_call().attempts] == expected
    lines = caught.value.__notes__[0].splitlines()[1:]
    for line, (model, error) in zip(lines, expected, strict=True):
        assert f"{model}: {error}" in line
        assert " ms" in line
