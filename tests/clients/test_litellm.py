import copy

import pytest

from resilience import Budget, Cache, Fallback, RefusedError, Retry, UnknownPriceError, last_call
from resilience.clients.litellm_loader import load
from resilience.testing import Reply
from tests.clients.test_sdk_surface import CHAT, sync_and_async
from tests.clients.ways import HELLO, MESSAGES, result

litellm = load()
imported_early = litellm.completion


@sync_and_async
async def test_embeddings_are_not_retried_by_litellm(make_local_stack, provider, clock, is_async):
    stack = make_local_stack(Retry(attempts=2), clock=clock)
    embed = stack.aembedding if is_async else stack.embedding
    provider.script(Reply(status=500), Reply(status=500), Reply(input_tokens=8))

    with pytest.raises(litellm.InternalServerError):
        await result(embed(model="text-embedding-3-small", input=["Hi"]))
    assert provider.count() == 2

    assert (await result(embed(model="text-embedding-3-small", input=["Hi"]))).data
    assert last_call().input_tokens == 8


@sync_and_async
async def test_litellms_retry_settings_become_attempts(
    make_local_stack, provider, clock, monkeypatch, is_async
):
    stack = make_local_stack(clock=clock)
    complete = stack.acompletion if is_async else stack.completion
    provider.always(Reply(status=500))
    monkeypatch.setattr(litellm, "num_retries", 3)

    with pytest.raises(litellm.InternalServerError):
        await result(complete(**CHAT))

    assert provider.count() == len(last_call().attempts) == 4


def test_a_function_that_was_imported_before_the_decorator_is_seen(
    make_local_stack, provider, clock
):
    @make_local_stack(Retry(attempts=2), clock=clock)
    def ask():
        return imported_early("anthropic/claude-haiku-4-5", MESSAGES).choices[0].message.content

    provider.script(Reply(status=500))

    assert ask() == HELLO
    assert [each.model for each in last_call().attempts] == ["anthropic/claude-haiku-4-5"] * 2


@sync_and_async
async def test_a_routers_requests_are_each_charged_once(make_local_stack, provider, is_async):
    stack = make_local_stack(Budget(daily=10))
    router = litellm.Router([{"model_name": "main", "litellm_params": {"model": "openai/gpt-4o"}}])

    with stack.run("routed"):
        await result((router.acompletion if is_async else router.completion)("main", MESSAGES))

    assert (provider.count(), str(stack.budgets.status()[0].spent)) == (1, "0.000075")


@sync_and_async
@pytest.mark.parametrize("layers", [[Retry(attempts=3)], []], ids=["our-retries", "its-retries"])
async def test_a_router_does_not_multiply_attempts(
    make_local_stack, provider, clock, layers, is_async
):
    router = litellm.Router([{"model_name": "main", "litellm_params": {"model": "openai/gpt-4o"}}])
    provider.always(Reply(status=500, headers={"retry-after-ms": "1"}))

    with (
        make_local_stack(*layers, clock=clock).run("routed"),
        pytest.raises(litellm.InternalServerError),
    ):
        await result((router.acompletion if is_async else router.completion)("main", MESSAGES))

    assert provider.count() == 3


@sync_and_async
async def test_litellms_global_fallbacks_are_charged_or_off(
    make_local_stack, provider, monkeypatch, is_async
):
    monkeypatch.setattr(litellm, "model_fallbacks", ["gpt-4o"])
    stack = make_local_stack(Retry(attempts=1), Budget(daily=10))
    provider.always("gpt-4o-mini", Reply(status=500))

    with pytest.raises(litellm.InternalServerError):
        await result((stack.acompletion if is_async else stack.completion)("gpt-4o-mini", MESSAGES))
    assert provider.count() == 1

    with stack.run("global fallbacks"):
        complete = litellm.acompletion if is_async else litellm.completion
        await result(complete("gpt-4o-mini", MESSAGES))
    assert (provider.count(), str(stack.budgets.status()[0].spent)) == (3, "0.000075")


def test_a_wrapped_client_keeps_its_stack_under_litellm(make_local_stack, provider):
    inner = make_local_stack(Budget(daily=10), namespace="the-clients")
    outer = make_local_stack(Budget(daily=10), namespace="the-runs")

    with outer.run("both"):
        litellm.completion(**CHAT, client=inner.wrap(provider.openai(), team="search"))
        assert last_call().labels == {"team": "search"}

    assert [str(each.budgets.status()[0].spent) for each in (inner, outer)] == ["0.000075"] * 2


def test_an_alias_is_priced_as_its_model(make_local_stack, provider, monkeypatch):
    monkeypatch.setattr(litellm, "model_alias_map", {"best": "gpt-4o"})

    make_local_stack(Budget(daily=10)).completion("best", MESSAGES)

    assert (last_call().model, provider.count("gpt-4o")) == ("gpt-4o", 1)


@sync_and_async
async def test_a_request_that_litellm_cannot_build_is_free(make_local_stack, provider, is_async):
    stack = make_local_stack(Retry(attempts=3), Budget(daily=10))
    orphan = [{"role": "tool", "content": "Hi", "tool_call_id": "of no call"}]
    complete = stack.acompletion if is_async else stack.completion

    with pytest.raises(litellm.APIConnectionError):
        await result(complete("gemini/gemini-2.5-flash", orphan))

    assert [each.error_kind for each in last_call().attempts] == ["invalid"]
    assert stack.budgets.status()[0].remaining == 10


def test_litellms_own_fallbacks_are_refused(make_local_stack, provider):
    with pytest.raises(ValueError, match="Fallback"):
        make_local_stack().completion(**CHAT, fallbacks=["gpt-4o-mini"])
    assert provider.count() == 0


@sync_and_async
async def test_litellms_own_fallbacks_in_a_function_are_charged(
    make_local_stack, provider, is_async
):
    stack = make_local_stack(Retry(attempts=1), Budget(daily=10))
    provider.always("gpt-4o-mini", Reply(status=500))

    with stack.run("own fallbacks"):
        complete = litellm.acompletion if is_async else litellm.completion
        await result(complete("gpt-4o-mini", MESSAGES, fallbacks=["gpt-4o"]))

    assert (provider.count(), str(stack.budgets.status()[0].spent)) == (2, "0.000075")


def test_arguments_and_clients_are_left_as_they_were(make_local_stack, provider):
    client = provider.openai(max_retries=5)
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string"}},
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    before = copy.deepcopy(tools)
    provider.script(Reply(status=500))
    stack = make_local_stack(Fallback("gemini/gemini-2.5-flash"), Retry(attempts=1))

    stack.completion(**CHAT, tools=tools, client=client)

    assert (tools, client.max_retries, last_call().used_fallback) == (before, 5, True)


def test_a_pause_is_shared_with_the_providers_own_sdk(make_local_stack, provider):
    stack = make_local_stack(Retry(attempts=1))
    provider.script(Reply(status=401))
    with pytest.raises(litellm.AuthenticationError):
        stack.completion(model="openai/gpt-4o", messages=MESSAGES)

    with pytest.raises(RefusedError):
        stack.wrap(provider.openai()).chat.completions.create(**CHAT)

    assert provider.count() == 1


MODELS = ["openai/gpt-4o", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash"]


@sync_and_async
@pytest.mark.parametrize("usage", [None, {"promptTokenCount": None}], ids=["missing", "null"])
@pytest.mark.parametrize("model", MODELS)
async def test_a_reply_with_no_usage_arrives(make_local_stack, provider, model, usage, is_async):
    stack = make_local_stack(Retry(attempts=2))
    complete = stack.acompletion if is_async else stack.completion
    provider.always(Reply(usage=usage))

    reply = await result(complete(model=model, messages=MESSAGES))

    assert (reply.choices[0].message.content, provider.count()) == (HELLO, 1)
    assert (last_call().total_cost > 0, last_call().cost_estimated) == (True, True)


@pytest.mark.parametrize("usage", [None, {}], ids=["missing", "empty"])
@pytest.mark.parametrize("model", MODELS)
def test_litellms_own_count_is_marked_as_an_estimate(make_local_stack, provider, model, usage):
    provider.always(Reply(usage=usage))
    options = {"stream": True, "stream_options": {"include_usage": True}}

    *_, last = make_local_stack().completion(model=model, messages=MESSAGES, **options)

    assert last.usage is not None
    assert (last_call().input_tokens > 0, last_call().cost_estimated) == (True, True)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_a_reply_that_litellm_cannot_read_is_charged_once(make_local_stack, provider, clock):
    provider.always(Reply(usage={"prompt_tokens": "many"}))

    with pytest.raises(litellm.InternalServerError):
        make_local_stack(Retry(attempts=2), clock=clock).completion(**CHAT)

    assert (provider.count(), last_call().total_cost > 0) == (1, True)


def test_clients_with_other_headers_share_no_cached_reply(make_local_stack, provider):
    stack = make_local_stack(Cache())
    for user in ("ann", "ann", "bob"):
        client = provider.openai(default_headers={"x-user": user})
        stack.completion(**CHAT, temperature=0, client=client)

    assert provider.count() == 2


OTHER_FUNCTIONS = {
    "responses": {"input": "Hi"},
    "text_completion": {"prompt": "Hi"},
}


@sync_and_async
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("model", MODELS[:2])
@pytest.mark.parametrize("name", OTHER_FUNCTIONS)
async def test_other_functions_are_charged_once(
    make_local_stack, provider, clock, name, model, stream, is_async
):
    stack = make_local_stack(Retry(attempts=2), Budget(daily=10), clock=clock)
    provider.script(Reply(status=500))

    with stack.run("other functions"):
        function = getattr(litellm, f"a{name}" if is_async else name)
        reply = await result(function(model=model, stream=stream, **OTHER_FUNCTIONS[name]))
        if stream:
            assert [each async for each in reply] if is_async else list(reply)
        record = last_call()

    assert (provider.count(), record.total_tokens, record.cost_estimated) == (2, 15, False)
    assert stack.budgets.status()[0].spent == record.total_cost > 0


@sync_and_async
async def test_an_image_does_not_pass_a_hard_budget_as_free(make_local_stack, provider, is_async):
    name = "aimage_generation" if is_async else "image_generation"

    with make_local_stack(Budget(daily=10)).run("images"), pytest.raises(UnknownPriceError):
        await result(getattr(litellm, name)(prompt="A cat", model="gemini/gemini-2.5-flash-image"))

    assert provider.count() == 0
