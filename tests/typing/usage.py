"""Code that a user might write. mypy checks it, and nothing runs it.

Each `type: ignore` marks a mistake that must be reported: strict mypy rejects an unused one.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypeVar, assert_type

from anthropic import Anthropic
from anthropic.types import Message
from openai import AsyncOpenAI, AsyncStream, OpenAI, Stream
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Call,
    CallRecord,
    Fallback,
    Price,
    RateLimit,
    Retry,
    Run,
    Stack,
    Target,
    Timeout,
    context,
    last_call,
)

T = TypeVar("T")
MINUTE = timedelta(minutes=1)

stack = Stack(
    Timeout(total=MINUTE, attempt=30, first_token=2.5, idle=MINUTE),
    Fallback("gpt-4o-mini", Target("gpt-4o", client=OpenAI())),
    Retry(attempts=3, base=timedelta(milliseconds=100), max_delay=MINUTE, on=KeyError),
    Breaker(errors=5, within=MINUTE, cooldown=MINUTE, failure_rate=0.5),
    RateLimit(rpm=500, tpm=lambda labels: 1000, max_wait=MINUTE, per=("tenant", "model")),
    Budget(hourly=0.5, daily=100, monthly=Decimal("2000.00"), warn_at=0.8),
    Budget(daily=5, per="tenant", enforcement="soft", only={"plan": "free"}),
    prices={"mine": Price(input=Decimal("0.15"), output=2), "prod": "azure/gpt-4o"},
    store_timeout=timedelta(milliseconds=250),
    lease=MINUTE,
)


def mistaken_options() -> None:
    Retry(attempt=3)  # type: ignore[call-arg]
    Budget(daily=5, enforcement="firm")  # type: ignore[arg-type]
    Stack(stor="memory://")  # type: ignore[arg-type]


@stack
def plain(text: str, *, limit: int = 3) -> list[str]:
    return [text] * limit


@stack(model="gpt-4o", agent="support")
def with_options(text: str) -> int:
    return len(text)


@stack
async def coroutine(text: str) -> float:
    return 1.0


@stack(model="gpt-4o")
def words(text: str) -> Iterator[str]:
    yield text


@stack
async def words_later(text: str) -> AsyncIterator[str]:
    yield text


@stack
def generic(value: T) -> T:
    return value


class Service:
    @stack
    def method(self, text: str) -> bytes:
        return text.encode()

    @classmethod
    @stack(agent="support")
    async def of_class(cls, count: int) -> str:
        return str(count)


async def decorated_functions_keep_their_signatures() -> None:
    assert_type(plain("a", limit=2), list[str])
    assert_type(with_options("a"), int)
    assert_type(await coroutine("a"), float)
    assert_type(words("a"), Iterator[str])
    assert_type(words_later("a"), AsyncIterator[str])
    assert_type(generic(MINUTE), timedelta)
    assert_type(Service().method("a"), bytes)
    assert_type(await Service.of_class(1), str)

    plain("a", limits=2)  # type: ignore[call-arg]
    with_options(1)  # type: ignore[arg-type]
    coroutine("a")  # type: ignore[unused-coroutine]
    Service().method()  # type: ignore[call-arg]


class OwnClient(OpenAI):
    def own_method(self) -> int:
        return 1


async def wrapped_clients_keep_their_types() -> None:
    client = assert_type(stack.wrap(OpenAI(), agent="support"), OpenAI)
    create = client.chat.completions.create
    assert_type(create(model="gpt-4o", messages=[]), ChatCompletion)
    assert_type(create(model="gpt-4o", messages=[], stream=True), Stream[ChatCompletionChunk])
    create(messages=[])  # type: ignore[call-overload]

    later = stack.wrap(AsyncOpenAI()).chat.completions
    assert_type(await later.create(model="gpt-4o", messages=[]), ChatCompletion)
    stream = await later.create(model="gpt-4o", messages=[], stream=True)
    assert_type(stream, AsyncStream[ChatCompletionChunk])
    assert_type(stack.wrap(OwnClient()).own_method(), int)
    claude = stack.wrap(Anthropic()).messages
    assert_type(claude.create(model="claude-sonnet-4-6", messages=[], max_tokens=9), Message)


async def own_layer(call: Call, call_next: Callable[[Call], Awaitable[Any]]) -> Any:
    assert_type(call.labels.get("plan"), str | None)
    assert_type(call.record, CallRecord)
    return await call_next(assert_type(call.replace(model="gpt-4o-mini"), Call))


Stack(own_layer, Retry())


async def runs_and_records() -> None:
    with context(tenant="acme"), stack.run("report", max_cost=Decimal(2), timeout=MINUTE) as run:
        assert_type(run, Run)
        assert_type(run.bind(with_options)("a"), int)
    async with stack.run("report", max_cost=0.5) as run:
        assert_type(run, Run)
    if record := last_call():
        assert_type(record.total_cost, Decimal | None)
    assert_type(stack.budgets.remaining("daily", tenant="acme"), Decimal | None)
    assert_type(await stack.budgets.aexceeded("daily"), bool)
    try:
        plain("a")
    except BudgetExceededError as error:
        assert_type(error.retry_after, float | None)
