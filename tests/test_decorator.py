import asyncio
import enum
import functools
import gc
import inspect
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest

from resilience import (
    Budget,
    BudgetExceededError,
    DeadlineExceededError,
    Fallback,
    RateLimit,
    Retry,
    Timeout,
    Usage,
    context,
    last_call,
    report_usage,
)
from resilience.testing import Reply
from tests.calls import DIME, DIMES, MESSAGES, PRICES, ask, dime, figures, passes

REPLY = {"model": "a", "choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 0}}


@pytest.fixture
def stack(make_stack, provider, clock):
    provider.always(dime())
    limits = RateLimit(concurrent=1, max_wait=0), Budget(daily=0.2)
    return make_stack(Fallback("b"), Retry(), *limits, clock=clock, **DIMES)


class TestAFunctionThatNamesItsModelInTheBody:
    def test_gets_the_cap_retries_and_fallback(self, stack, provider):
        provider.always("a", Reply(status=503))
        client, runs = provider.openai(), []

        @stack
        def classify():
            runs.append(1)
            return ask(client).choices[0].message.content

        assert isinstance(classify(), str)
        assert (len(runs), provider.count("a"), last_call().chosen_model) == (1, 3, "b")
        assert [passes(classify), passes(classify)] == [True, False]
        assert ask(client, "b").model == "b"
        assert figures(stack) == (2 * DIME, 0, 0)

    async def test_may_be_an_async_method(self, stack, provider):
        class Service:
            client = provider.async_anthropic()

            @stack(tenant="x")
            async def answer(self):
                request = self.client.messages.create(model="a", messages=MESSAGES, max_tokens=9)
                return (await asyncio.ensure_future(request)).content[0].text

        assert inspect.iscoroutinefunction(Service().answer)
        await Service().answer()
        assert (last_call().total_cost, last_call().labels) == (DIME, {"tenant": "x"})

    def test_is_not_run_again_for_its_own_error(self, stack, provider):
        @stack
        def save():
            ask(provider.openai())
            raise ConnectionError("the database")

        with pytest.raises(ConnectionError):
            save()
        assert provider.count() == 1

    async def test_has_the_timeout_for_each_request(self, make_local_stack, provider):
        client = provider.async_openai()

        @make_local_stack(Timeout(total=1))
        async def slow():
            await ask(client)
            await asyncio.sleep(1.1)
            return await ask(client)

        assert (await slow()).model == "a"

    def test_may_return_a_stream(self, stack, provider):
        stream = stack(lambda: ask(provider.openai(), stream=True))()
        assert isinstance(stream, openai.Stream)
        list(stream)
        assert figures(stack) == (DIME, 0, 0)


class TestAFunctionWithAModel:
    def test_is_the_attempt_and_follows_the_fallback(self, stack):
        asked = []

        @stack
        def unknown_client(prompt, /, model="a"):
            asked.append(model)
            if model == "a":
                raise ConnectionRefusedError
            return {**REPLY, "model": model}

        assert unknown_client("hi")["model"] == "b"
        assert (asked, figures(stack)) == (["a", "a", "a", "b"], (DIME, 0, 0))

    @pytest.mark.parametrize("wrapped", [False, True])
    def test_is_charged_once_for_a_request_that_we_see(self, stack, provider, wrapped):
        provider.always("a", Reply(status=503))
        client = stack.wrap(provider.openai()) if wrapped else provider.openai()
        function = stack(lambda model: ask(client, model))
        for _ in range(2):
            assert function("a").model == "b"
            assert [each.model for each in last_call().attempts] == ["a", "a", "a", "b"]
        assert (provider.count(), figures(stack)) == (8, (2 * DIME, 0, 0))
        assert not passes(function, "b")

    def test_named_to_the_decorator_falls_back_inside(self, stack, provider):
        provider.always("a", Reply(status=503))
        assert stack(model="a")(lambda: ask(provider.openai()).model)() == "b"
        assert (provider.count("a"), figures(stack)[0]) == (3, DIME)

    def test_that_cannot_change_skips_the_fallback(self, stack):
        @stack(model="a")
        def fixed():
            raise ConnectionRefusedError

        with pytest.raises(ConnectionRefusedError):
            fixed()
        assert "no `model` parameter" in last_call().attempts[-1].error

    def test_is_sized_and_capped_by_its_arguments(self, make_local_stack):
        stack = make_local_stack(Budget(daily=0.2))

        @stack
        def chat(model, messages, max_tokens=None):
            report_usage(Usage(10, 5))
            return max_tokens

        assert 4900 < chat("gpt-4o", MESSAGES) <= 5000
        assert chat("gpt-4o", MESSAGES, 100) == 100
        assert Decimal("0.001") < last_call().attempts[0].held < Decimal("0.002")

    def test_with_no_usage_is_charged_a_marked_estimate(self, make_local_stack):
        stack = make_local_stack(Budget(daily=5))
        stack(lambda model, prompt: "an answer")("gpt-4o", "a question")
        assert last_call().cost_estimated
        assert figures(stack)[0] == last_call().total_cost > 0

    def test_keeps_its_hold_through_an_embedding(self, stack, provider):
        @stack(model="a")
        def answer():
            provider.openai().embeddings.create(model="b", input="x")
            assert figures(stack)[:2] == (DIME, DIME)
            return REPLY

        answer()
        assert figures(stack) == (2 * DIME, 0, 0)

    def test_is_not_charged_again_for_reporting_what_we_saw(self, stack, provider):
        stack(model="a")(lambda: report_usage(ask(provider.openai())))()
        assert figures(stack)[0] == DIME

    async def test_may_be_an_sdk_method(self, stack, provider):
        create = stack(provider.async_openai().chat.completions.create)
        provider.script(Reply(status=503))
        for _ in range(2):
            assert (await create(model="a", messages=MESSAGES)).model == "a"
        assert (provider.count(), figures(stack)) == (3, (2 * DIME, 0, 0))

    async def test_that_hangs_fails_over(self, make_local_stack):
        @make_local_stack(Timeout(total=1), Fallback("b"), prices=PRICES)
        async def chat(model):
            await asyncio.sleep(9 if model == "a" else 0)
            return model

        assert await chat("a") == "b"


class TestAFunctionWithNeither:
    def test_gets_retries_and_one_piece_of_advice(self, stack, caplog):
        errors = [ConnectionError(), TimeoutError()]

        @stack
        def opaque():
            if errors:
                raise errors.pop()

        opaque()
        assert (len(last_call().attempts), last_call().total_cost) == (3, None)
        opaque()
        (advice,) = [each for each in caplog.records if each.levelno == logging.WARNING]
        assert "@stack(model=...)" in advice.getMessage()

    async def test_gets_the_timeout(self, make_local_stack):
        with pytest.raises(DeadlineExceededError):
            await make_local_stack(Timeout(total=0.05))(asyncio.sleep)(9)

    def test_that_reports_usage_is_charged_and_then_gated(self, stack):
        function = stack(lambda: report_usage(REPLY))
        assert [passes(function) for _ in range(3)] == [True, True, False]
        assert figures(stack)[0] == 2 * DIME


class TestGenerators:
    def test_keep_the_labels_of_their_call_and_leak_none(self, make_local_stack, provider):
        provider.always(dime())
        stack = make_local_stack(Budget(daily=1, per="tenant"), **DIMES)
        client = provider.openai()

        @stack
        def words():
            yield "first"
            yield from ask(client, stream=True)

        assert inspect.isgeneratorfunction(words)
        with context(tenant="x"):
            started = words()
        for _ in started:
            pass
        ask(client)
        assert figures(stack, tenant="x") == (DIME, 0, 0)

    def test_are_retried_only_before_their_first_item(self, stack):
        failures = [0, 1]

        @stack
        def words(model):
            if failures.pop(0) == 0:
                raise ConnectionRefusedError
            yield "word"
            raise ConnectionResetError

        items = words("a")
        assert next(items) == "word"
        with pytest.raises(ConnectionResetError):
            next(items)
        assert (failures, figures(stack)[1], last_call().status) == ([], 0, "error")

    def test_take_send_and_throw_and_return(self, stack):
        @stack(model="a")
        def echo():
            try:
                yield (yield "ready")
            except KeyError:
                yield "caught"
            report_usage(Usage(500))
            return "over"

        items = echo()
        assert [next(items), items.send("hi"), items.throw(KeyError())] == ["ready", "hi", "caught"]
        with pytest.raises(StopIteration, match="over"):
            next(items)
        assert figures(stack) == (DIME / 2, 0, 0)

    async def test_async_ones_settle_when_closed_early(self, stack, provider):
        @stack
        async def words(model):
            async with await ask(provider.async_openai(), model, stream=True) as stream:
                async for chunk in stream:
                    yield chunk

        assert inspect.isasyncgenfunction(words)
        items = words("a")
        await anext(items)
        await items.aclose()
        assert figures(stack) == (DIME, 0, 0)
        assert (last_call().status, last_call().cost_estimated) == ("success", True)
        assert len([chunk async for chunk in words("a")]) > 5
        with pytest.raises(BudgetExceededError):
            await anext(words("a"))


def test_reporting_outside_a_stack_is_an_error():
    with pytest.raises(RuntimeError, match="inside a @stack function"):
        report_usage(Usage(1))


class TestWhatAFunctionHides:
    def test_a_request_to_another_model_does_not_pay_for_its_own(self, stack, provider):
        @stack
        def guarded(model):
            ask(provider.openai(), "free")
            return REPLY  # from some other client

        assert [passes(guarded, "a") for _ in range(3)] == [True, True, False]

    def test_a_branch_that_we_do_not_see_is_charged_and_gated(self, stack, provider):
        @stack
        def either(model, known):
            return ask(provider.openai(), model) if known else "from some other client"

        assert [passes(either, "a", known) for known in (True, False, False)] == [True, True, False]

    @pytest.mark.parametrize("options", [{}, {"model": "a"}])
    def test_a_wrapped_client_on_a_thread_counts_once(self, make_stack, provider, clock, options):
        provider.always(dime())
        stack = make_stack(Fallback("b"), Retry(), Budget(daily=1), clock=clock, **DIMES)
        client = stack.wrap(provider.openai())
        with ThreadPoolExecutor() as pool:
            function = stack(**options)(lambda: pool.submit(ask, client).result())
            function()
            provider.always(Reply(status=503))
            with pytest.raises(openai.InternalServerError):
                function()
        assert (figures(stack), provider.count()) == ((DIME, 0, 0), 7)

    def test_a_reply_that_it_kept_is_not_charged_again(self, stack, provider):
        cached = stack(functools.cache(lambda: ask(provider.openai())))
        assert all(passes(cached) for _ in range(4))
        assert figures(stack)[0] == DIME

    def test_an_alias_does_not_multiply_attempts(self, make_local_stack, provider, clock):
        provider.always(Reply(status=503))
        stack = make_local_stack(Fallback("b"), Retry(), clock=clock)
        with pytest.raises(openai.InternalServerError):
            stack(lambda model: ask(provider.openai(), {"smart": "a"}.get(model, model)))("smart")
        assert (provider.count("a"), provider.count("b")) == (3, 3)

    def test_an_error_that_it_renames_still_falls_back(self, stack, provider):
        provider.always("a", Reply(status=503))

        @stack
        def renaming(model):
            try:
                return ask(provider.openai(), model).model
            except openai.APIError:
                raise RuntimeError("the model failed")  # noqa: B904

        assert (renaming("a"), provider.count("a")) == ("b", 3)

    def test_each_request_of_its_loop_is_a_call(self, make_local_stack, provider):
        stack = make_local_stack(Budget(daily=3, unit="calls"))
        assert not passes(
            stack(lambda model: [ask(provider.openai(), model) for _ in "12345"]), "a"
        )
        assert provider.count() == 3

    def test_a_reply_cut_by_the_cap_that_it_passed_on_is_an_error(self, make_local_stack, provider):
        provider.always(Reply(output_tokens=9000))

        @make_local_stack(Budget(daily=0.02))
        def chat(model, prompt, max_tokens=None):
            return ask(provider.openai(), model, max_tokens=max_tokens).choices[0].message.content

        with pytest.raises(BudgetExceededError, match="cut at 1,024"):
            chat("gpt-4o", "Hello")

    def test_a_model_may_be_an_enum(self, stack, provider):
        model = enum.Enum("Model", {"BIG": "a"}, type=str).BIG
        assert stack(lambda model: ask(provider.openai(), model))(model).model == "a"

    def test_a_generator_is_bound_by_the_run_that_reads_it(self, stack, provider):
        @stack
        def replies():
            yield ask(provider.openai())

        made_outside = replies()
        with stack.run("job", max_cost=0):
            assert not passes(next, made_outside)

    def test_its_arguments_are_freed_with_no_help_from_the_collector(self, stack):
        class Prompt(list):
            pass

        function, prompt = stack(lambda model, messages: REPLY), Prompt(MESSAGES)
        gone = weakref.ref(prompt)
        gc.disable()
        try:
            function("a", prompt)
            del prompt
            assert gone() is None
        finally:
            gc.enable()

    def test_a_stream_helper_that_it_returns_is_still_gated(self, stack, provider):
        @stack(tenant="x")
        def helper():
            return provider.anthropic().messages.stream(model="a", messages=MESSAGES, max_tokens=9)

        def read():
            with helper() as stream:
                stream.get_final_message()

        assert [passes(read) for _ in range(3)] == [True, True, False]
        assert last_call().labels == {"tenant": "x"}

    @pytest.mark.parametrize("options", [{}, {"estimate": Usage(cost=0.4)}])
    def test_a_stated_cost_needs_no_model(self, make_local_stack, options):
        stack = make_local_stack(Budget(daily=1))
        function = stack(**options)(lambda: report_usage(Usage(cost=0.4)))
        assert [passes(function) for _ in range(3)] == [True, True, False]

    def test_a_model_that_it_translates_costs_only_the_request(self, stack, provider):
        stack(lambda model: ask(provider.openai(), "b").choices[0].message.content)("a")
        assert (figures(stack), last_call().model) == ((DIME, 0, 0), "b")
