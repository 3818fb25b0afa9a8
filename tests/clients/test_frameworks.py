"""Frameworks need no code of their own: a decorator or a wrapped client is enough."""

from decimal import Decimal

import pytest

from resilience import Budget, BudgetExceededError, Fallback, Retry, last_call
from resilience.testing import Reply, ToolCall
from tests.clients.test_sdk_surface import City
from tests.clients.ways import HELLO, MESSAGES, result


def langchain(kind, how):
    def build(stack, provider):
        from langchain_anthropic import ChatAnthropic
        from langchain_openai import ChatOpenAI

        if kind == "openai":
            model = ChatOpenAI(model="gpt-4o")
        else:
            model = ChatAnthropic(model="claude-sonnet-4-6", max_tokens=100)

        def invoke():
            return model.invoke("Hi").text

        async def ainvoke():
            return (await model.ainvoke("Hi")).text

        def stream():
            return "".join(chunk.text for chunk in model.stream("Hi"))

        async def astream():
            return "".join([chunk.text async for chunk in model.astream("Hi")])

        def batch():
            return model.batch(["Hi"])[0].text

        return stack(locals()[how])

    return build


def pydantic_ai(how):
    def build(stack, provider):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        if how == "decorated":
            agent = Agent("anthropic:claude-sonnet-4-6")

            @stack
            async def ask():
                return (await agent.run("Hi")).output

            return ask
        client = stack.wrap(provider.async_openai())
        agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))

        async def run():
            if how == "wrapped":
                return (await agent.run("Hi")).output
            async with agent.run_stream("Hi") as streamed:
                return await streamed.get_output()

        return run

    return build


def openai_agents(streamed):
    def build(stack, provider):
        from agents import Agent, OpenAIResponsesModel, RunConfig, Runner

        agent = Agent(
            "helper", model=OpenAIResponsesModel("gpt-4o", stack.wrap(provider.async_openai()))
        )
        config = RunConfig(tracing_disabled=True)

        async def run():
            if not streamed:
                return (await Runner.run(agent, "Hi", run_config=config)).final_output
            running = Runner.run_streamed(agent, "Hi", run_config=config)
            async for _ in running.stream_events():
                pass
            return running.final_output

        return run

    return build


FRAMEWORKS = {
    **{
        f"langchain-{kind}-{how}": langchain(kind, how)
        for kind in ("openai", "anthropic")
        for how in ("invoke", "ainvoke", "stream", "astream", "batch")
    },
    **{f"pydantic-ai-{how}": pydantic_ai(how) for how in ("decorated", "wrapped", "streamed")},
    "agents": openai_agents(streamed=False),
    "agents-streamed": openai_agents(streamed=True),
}
each_framework = pytest.mark.parametrize("build", FRAMEWORKS.values(), ids=FRAMEWORKS)


@each_framework
async def test_attempts_do_not_multiply_and_a_reply_is_charged_once(
    build, make_local_stack, provider, clock
):
    records = []
    layers = (Fallback("spare"), Retry(attempts=3), Budget(daily=10))
    stack = make_local_stack(
        *layers, prices={"spare": "gpt-4o"}, sinks=[records.append], clock=clock
    )
    ask = build(stack, provider)
    provider.always(Reply(status=500))

    with pytest.raises(Exception, match="500"):
        await result(ask())
    assert provider.count() == 6

    provider.always("spare", Reply(input_tokens=1000, output_tokens=100))
    assert await result(ask()) == HELLO

    stack.flush()
    assert provider.count() == 10
    assert (
        stack.budgets.status()[0].spent == sum(r.total_cost for r in records) == Decimal("0.0035")
    )


@each_framework
async def test_a_refusal_reaches_the_caller(build, make_local_stack, provider):
    with pytest.raises(BudgetExceededError):
        await result(build(make_local_stack(Budget(daily=0)), provider)())
    assert provider.count() == 0


def test_instructor_is_charged_for_each_reply_that_it_rejects(make_local_stack, provider, clock):
    import instructor

    stack = make_local_stack(Retry(attempts=3), Budget(daily=10), clock=clock)
    client = instructor.from_openai(stack.wrap(provider.openai()))
    wrong, right = (Reply(tool_calls=[ToolCall("City", each)]) for each in ({}, {"name": "Oslo"}))
    provider.script(wrong, Reply(status=500), right)

    city = client.create(model="gpt-4o", messages=[*MESSAGES], response_model=City)

    assert (city.name, provider.count()) == ("Oslo", 3)
    assert stack.budgets.status()[0].spent == 2 * last_call().total_cost

    provider.always(Reply(status=500))
    with pytest.raises(Exception, match="500"):
        client.create(model="gpt-4o", messages=[*MESSAGES], response_model=City)
    assert provider.count() == 6


@pytest.mark.parametrize("decorated", [False, True])
def test_a_refusal_gets_through_instructor(make_local_stack, provider, decorated):
    import instructor

    stack = make_local_stack(Budget(daily=0))
    client = instructor.from_openai(
        provider.openai() if decorated else stack.wrap(provider.openai())
    )

    def ask():
        return client.create(model="gpt-4o", messages=[*MESSAGES], response_model=City)

    with pytest.raises(Exception) as caught:
        stack(ask)() if decorated else ask()

    assert isinstance(caught.value.__cause__, BudgetExceededError)
    assert provider.count() == 0
