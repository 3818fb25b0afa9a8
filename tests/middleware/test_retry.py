from contextlib import suppress

import openai
import pytest
import tenacity

from resilience import Fallback, Retry, Timeout, last_call
from resilience.testing import Reply
from tests.calls import ask


def failing(stack, error):
    runs = []

    @stack(model="a")
    def fail():
        runs.append(1)
        raise error

    with suppress(type(error)):
        fail()
    return len(runs)


def test_waits_follow_each_hint_and_jitter_never_shortens_them(make_stack, provider, clock):
    provider.script(*(Reply(status=429, retry_after=hint) for hint in (1, 5, 20)))
    ask(make_stack(Retry(attempts=4), clock=clock).wrap(provider.openai()))
    assert clock.sleeps == [1, 5, 20]
    assert [each.wait_ms for each in last_call().attempts] == [0, 1000, 5000, 20_000]


@pytest.mark.parametrize(
    ("backoff", "sleeps"),
    [("exponential", [1, 2, 4, 5]), ("linear", [1, 2, 3, 4]), ("constant", [1, 1, 1, 1])],
)
def test_no_sleep_follows_the_last_attempt(make_local_stack, clock, backoff, sleeps):
    retry = Retry(attempts=5, backoff=backoff, base=1, max_delay=5, jitter=False)
    assert failing(make_local_stack(retry, clock=clock), ConnectionError()) == 5
    assert clock.sleeps == sleeps


def test_jitter_is_full_by_default(make_local_stack, clock):
    failing(make_local_stack(Retry(attempts=200), clock=clock), TimeoutError())
    assert min(clock.sleeps[5:]) < 2 < 6 < max(clock.sleeps) <= 8


def test_a_long_hint_with_a_fallback_at_hand_means_the_fallback(make_stack, provider, clock):
    provider.always("a", Reply(status=429, retry_after=20))
    client = make_stack(Fallback("b"), Retry(), clock=clock).wrap(provider.openai())
    assert [ask(client).model, ask(client).model] == ["b", "b"]
    assert (clock.sleeps, provider.count("a")) == ([], 1)


def test_a_hint_past_the_deadline_is_not_slept(make_stack, provider, clock):
    provider.always(Reply(status=429, retry_after=60))
    with pytest.raises(openai.RateLimitError):
        ask(make_stack(Timeout(total=10), Retry(), clock=clock).wrap(provider.openai()))
    assert clock.sleeps == []


@pytest.mark.parametrize(
    ("on", "error", "runs"),
    [
        ((), KeyError(), 1),
        (KeyError, KeyError(), 3),
        (KeyError, ConnectionError(), 3),
        (lambda error: False, ConnectionError(), 1),
        (Exception, KeyboardInterrupt(), 1),
    ],
)
def test_on_adds_classes_or_decides(make_local_stack, clock, on, error, runs):
    assert failing(make_local_stack(Retry(on=on), clock=clock), error) == runs


def test_tenacity_strategies(make_local_stack, clock):
    retry = Retry(wait=tenacity.wait_fixed(2), stop=tenacity.stop_after_delay(9))
    assert failing(make_local_stack(retry, clock=clock), ConnectionError()) == 6
    assert clock.sleeps == [2] * 5


def test_with_no_retry_listed_the_clients_setting_is_ours(make_local_stack, provider, clock):
    provider.always(Reply(status=500))
    with pytest.raises(openai.InternalServerError):
        ask(make_local_stack(clock=clock).wrap(provider.openai(max_retries=4)))
    assert provider.count() == len(last_call().attempts) == 5


def test_in_a_wide_outage_about_one_call_in_five_retries(make_local_stack, clock):
    stack = make_local_stack(Retry(base=0), clock=clock)
    runs = [failing(stack, ConnectionError()) for _ in range(500)]
    assert runs[:10] == [3] * 10
    assert set(runs) == {1, 3}
    assert 100 <= runs.count(3) <= 111


def test_a_quiet_app_always_retries(make_local_stack, clock):
    stack = make_local_stack(Retry(base=0), clock=clock)
    for _ in range(50):
        assert failing(stack, ConnectionError()) == 3
        clock.advance(1)


def test_retries_that_succeed_use_up_no_allowance(make_local_stack, provider, clock):
    client = make_local_stack(Retry(base=0), clock=clock).wrap(provider.openai())
    for _ in range(30):
        provider.script(Reply(status=503))
        ask(client)
    assert provider.count() == 60
