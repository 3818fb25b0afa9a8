import openai
import pytest

from resilience import Budget, CircuitOpenError, Fallback, Retry, Target, last_call
from resilience.testing import Reply
from tests.calls import DIME, DIMES, MESSAGES, ask, dime, figures

ONCE = Retry(attempts=1)


def models(provider):
    return [request.model for request in provider.requests]


def test_a_mapping_gives_each_model_its_chain(make_local_stack, provider):
    provider.always(Reply(status=503))
    layer = Fallback({"a": ["b", "a", "c"], "b": "a"})
    client = make_local_stack(layer, ONCE).wrap(provider.openai())
    for model in "abc":
        with pytest.raises(openai.InternalServerError):
            ask(client, model)
    assert "".join(models(provider)) == "abc" + "ba" + "c"


def test_the_callers_mistake_goes_nowhere_else(make_local_stack, provider):
    provider.always(Reply(status=400))
    with pytest.raises(openai.BadRequestError):
        ask(make_local_stack(Fallback("b"), Retry()).wrap(provider.openai()))
    assert models(provider) == ["a"]


def test_when_judges_replies_and_each_is_charged(make_local_stack, provider):
    provider.always(dime(text="no"))
    layer = Fallback("b", "c", when=lambda reply: reply.model != "b")
    stack = make_local_stack(layer, Budget(daily=1), **DIMES)
    assert ask(stack.wrap(provider.openai())).model == "b"
    assert (last_call().fallback_reason, figures(stack)[0]) == ("quality_fail", 2 * DIME)


def test_a_judged_reply_is_kept_if_nothing_better_comes(make_local_stack, provider):
    provider.always("b", Reply(status=503))
    client = make_local_stack(Fallback("b", when=bool), ONCE).wrap(provider.openai())
    assert ask(client).model == last_call().chosen_model == "a"


@pytest.mark.parametrize(("safety", "answered"), [(False, "a"), (True, "b")])
def test_a_filtered_reply_falls_back_only_by_choice(make_local_stack, provider, safety, answered):
    provider.always("a", Reply(finish_reason="content_filter"))
    client = make_local_stack(Fallback("b", safety=safety)).wrap(provider.openai())
    assert ask(client).model == answered
    assert last_call().fallback_reason == ("safety" if safety else None)


def test_a_rejected_key_falls_back_only_to_another(make_local_stack, provider):
    provider.always("a", Reply(status=401))
    layer = Fallback("b", Target("c", client=provider.openai(api_key="other")))
    assert ask(make_local_stack(layer).wrap(provider.openai())).model == "c"
    assert [each.short_circuited_by for each in last_call().attempts] == [None, "unsuitable", None]


def test_a_prompt_too_long_goes_only_to_a_larger_window(make_local_stack, provider):
    provider.always("gpt-4o", Reply(status=400, error_code="context_length_exceeded"))
    client = make_local_stack(Fallback("gpt-4o-mini", "gpt-4.1")).wrap(provider.openai())
    ask(client, "gpt-4o")
    assert models(provider) == ["gpt-4o", "gpt-4.1"]


def test_an_embedding_keeps_its_model(make_local_stack, provider):
    provider.script(Reply(status=503))
    layer = Fallback("b", Target("a", client=provider.openai(api_key="other")))
    make_local_stack(layer, ONCE).wrap(provider.openai()).embeddings.create(model="a", input="x")
    assert models(provider) == ["a", "a"]


def test_if_nothing_was_sent_the_first_refusal_is_raised(make_local_stack, provider):
    stack = make_local_stack(Fallback("b"), Budget(daily=0), **DIMES)
    stack.breakers.open("a")
    with pytest.raises(CircuitOpenError) as refusal:
        ask(stack.wrap(provider.openai()))
    assert [e.short_circuited_by for e in refusal.value.record.attempts] == ["breaker", "budget"]


def test_when_is_given_the_parsed_reply_of_a_raw_response(make_local_stack, provider):
    stack = make_local_stack(Fallback("b", when=lambda reply: reply.model == "a"))
    completions = stack.wrap(provider.openai()).chat.completions.with_raw_response
    assert completions.create(model="a", messages=MESSAGES).parse().model == "b"
