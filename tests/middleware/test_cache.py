import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from resilience import (
    Budget,
    Cache,
    DeadlineExceededError,
    Fallback,
    RateLimit,
    Retry,
    Stack,
    Timeout,
    context,
    last_call,
)
from resilience.testing import FakeProvider, Reply, ToolCall
from tests.servers import RedisServer

HI = [{"role": "user", "content": "Hi"}]


class City(BaseModel):
    name: str


def ask(client, text="Hi", model="gpt-4o", **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def test_a_hit_is_free_passes_no_gate_and_is_recorded(make_stack, provider):
    stack = make_stack(Cache(), RateLimit(rpm=1, max_wait=0), Budget(daily=1))
    client = stack.wrap(provider.openai())
    provider.always(Reply(tool_calls=[ToolCall("look", {"q": 1})]))
    first, miss = ask(client), last_call()
    stack.breakers.open("gpt-4o")

    second, hit = ask(client), last_call()

    assert (type(second), second.model_dump()) == (type(first), first.model_dump())
    assert (miss.cache_hit, hit.cache_hit, hit.status, hit.attempts) == (False, True, "success", [])
    assert (hit.total_cost, hit.chosen_model, hit.tool_calls) == (0, "gpt-4o", ("look",))
    assert stack.budgets.status()[0].spent == miss.total_cost
    assert provider.count() == 1


WAYS = {
    "parse": lambda s, p: (
        s.wrap(p.openai())
        .chat.completions.parse(model="gpt-4o", messages=HI, response_format=City)
        .choices[0]
        .message.parsed
    ),
    "responses": lambda s, p: s.wrap(p.openai()).responses.create(model="gpt-4o", input="Hi"),
    "embeddings": lambda s, p: s.wrap(p.openai()).embeddings.create(
        model="text-embedding-3-small", input="Hi"
    ),
    "anthropic": lambda s, p: s.wrap(p.anthropic()).messages.create(
        model="claude-sonnet-4-6", messages=HI, max_tokens=50
    ),
    "litellm": lambda s, p: s.completion("gpt-4o", HI, response_format=City).choices[0].message,
}


@pytest.mark.parametrize("way", WAYS)
def test_replies_come_back_in_the_sdks_types(make_local_stack, provider, way):
    provider.always(Reply(text='{"name": "Oslo"}'))
    stack = make_local_stack(Cache())
    first, second = WAYS[way](stack, provider), WAYS[way](stack, provider)

    assert (type(second), second.model_dump()) == (type(first), first.model_dump())
    assert provider.count() == 1


def test_gemini_and_bedrock_replies_come_back_in_their_types(make_local_stack, provider):
    stack = make_local_stack(Cache())
    google, bedrock = stack.wrap(provider.google()), stack.wrap(provider.bedrock())
    messages = [{"role": "user", "content": [{"text": "Hi"}]}]
    for _ in range(2):
        generated = google.models.generate_content(model="gemini-2.5-flash", contents="Hi")
        said = bedrock.converse(modelId="amazon.nova-lite-v1:0", messages=messages)
        assert generated.text == said["output"]["message"]["content"][0]["text"]
    assert provider.count() == 2


def through_helper(stack, provider):
    messages = stack.wrap(provider.anthropic()).messages
    with messages.stream(model="claude-sonnet-4-6", messages=HI, max_tokens=50) as stream:
        return [stream.get_final_message()]


def read_gemini(client):
    stream = client.models.generate_content_stream(model="gemini-2.5-flash", contents="Hi")
    return [chunk.candidates[0] for chunk in stream]


async def read_async(stack, provider):
    async with stack.wrap(provider.async_openai()) as client:
        return [chunk async for chunk in await ask(client, stream=True)]


STREAMS = {
    "chat": lambda s, p: list(ask(s.wrap(p.openai()), stream=True)),
    "async": lambda s, p: asyncio.run(read_async(s, p)),
    "responses": lambda s, p: list(
        s.wrap(p.openai()).responses.create(model="gpt-4o", input="Hi", stream=True)
    ),
    "anthropic": through_helper,
    "gemini": lambda s, p: read_gemini(s.wrap(p.google())),
    "litellm": lambda s, p: list(s.completion("gpt-4o", HI, stream=True)),
}


@pytest.mark.parametrize("way", STREAMS)
def test_a_whole_stream_is_played_back(make_local_stack, provider, way):
    stack = make_local_stack(Cache())
    first, second = (
        [(type(c), c.model_dump()) for c in STREAMS[way](stack, provider)] for _ in "ab"
    )

    assert first == second
    assert provider.count() == 1


def test_a_stream_is_kept_only_if_whole_and_small_enough(make_local_stack, provider):
    stack = make_local_stack(
        Cache(max_reply_bytes=5000), Fallback("gpt-4o-mini"), Retry(attempts=1)
    )
    client = stack.wrap(provider.openai())
    provider.script(
        "gpt-4o", Reply(), Reply(finish_reason="length"), Reply(chunks=99), Reply(status=500)
    )
    with ask(client, stream=True) as left_early:
        next(left_early)
    list(left_early)

    streams = (ask(client, stream=True) for _ in range(5))
    hits = [list(stream) and stream.record.cache_hit for stream in streams]
    assert hits == [False, False, False, False, True]
    assert ask(client).choices[0].message.content


def test_stacks_on_one_store_share_replies_until_the_ttl(make_stack, provider, clock):
    one, other = (make_stack(Cache(ttl=60), clock=clock).wrap(provider.openai()) for _ in "ab")
    ask(one)
    clock.advance(59)
    ask(other)
    assert provider.count() == 1
    clock.advance(1)
    ask(other)
    ask(one)
    assert provider.count() == 2


def test_the_key_covers_all_that_shapes_a_reply(make_stack, provider):
    stack = make_stack(Cache())
    client = stack.wrap(provider.openai())
    tools = [{"type": "function", "function": {"name": "look"}}]
    with FakeProvider() as elsewhere:
        variants = [
            lambda: ask(client),
            lambda: ask(client, "Ho"),
            lambda: ask(client, model="gpt-4o-mini"),
            lambda: ask(client, temperature=0),
            lambda: ask(client, tools=tools),
            lambda: ask(client, extra_body={"seed": 1}),
            lambda: ask(client, extra_headers={"OpenAI-Project": "other"}),
            lambda: ask(client.with_options(api_key="another")),
            lambda: ask(stack.wrap(elsewhere.openai())),
            lambda: ask(stack.wrap(provider.openai(), tenant="a")),
            lambda: ask(stack.wrap(provider.openai(), tenant="b")),
            lambda: ask(stack.wrap(provider.openai(), org="b")),
            lambda: ask(make_stack(Cache(version=2)).wrap(provider.openai())),
            lambda: ask(make_stack(Cache(), namespace="other").wrap(provider.openai())),
        ]
        for expected in (False, True):
            hits = [variant() and last_call().cache_hit for variant in variants]
            assert hits == [expected] * len(variants)


def test_a_custom_key_stands_for_the_request_but_never_for_the_tenant(make_local_stack, provider):
    def key(call):
        text = call.request["messages"][0]["content"].lower()
        return None if text == "now" else text

    client = make_local_stack(Cache(key=key, ignore_labels=["request"])).wrap(provider.openai())
    hits = []
    cases = [("a", "Hi"), ("a", "HI"), ("b", "Hi"), ("a", "now"), ("a", "now")]
    for number, (tenant, text) in enumerate(cases):
        with context(tenant=tenant, request=number):
            hits.append(ask(client, text) and last_call().cache_hit)

    assert hits == [False, True, False, False, False]
    with pytest.raises(ValueError, match="tenant"):
        Cache(ignore_labels=["tenant"])


@pytest.mark.parametrize(
    "reply",
    [
        Reply(finish_reason="length"),
        Reply(finish_reason="content_filter"),
        Reply(text="x" * 3000),
        Reply(text="unwanted"),
        Reply(error_after=0),
    ],
)
def test_what_is_not_kept(make_local_stack, provider, reply):
    cache = Cache(max_reply_bytes=2000, keep=lambda r: r.choices[0].message.content != "unwanted")
    client = make_local_stack(cache, Retry(attempts=1)).wrap(provider.openai())
    provider.script(reply)
    ask(client)

    assert ask(client).choices[0].message.content == "Hello from the fake provider."
    assert provider.count() == 2


def test_errors_and_cut_streams_are_not_kept(make_local_stack, provider):
    client = make_local_stack(Cache(), Retry(attempts=1)).wrap(provider.openai())
    provider.script(Reply(status=500), Reply(chunks=5, cut_after=2))
    with pytest.raises(Exception, match="500"):
        ask(client)
    with pytest.raises(Exception, match="broke off"):
        list(ask(client, stream=True))

    assert list(ask(client, stream=True))
    assert ask(client).choices
    assert provider.count() == 4


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_fallbacks_reply_is_not_kept_wherever_the_cache_is(make_local_stack, provider, position):
    layers = [Fallback("gpt-4o-mini"), Retry(attempts=1)]
    layers.insert(position, Cache())
    client = make_local_stack(*layers).wrap(provider.openai())
    provider.script("gpt-4o", Reply(status=500), Reply(status=500))
    for _ in range(4):
        ask(client)

    assert (provider.count("gpt-4o"), provider.count("gpt-4o-mini")) == (3, 2)
    assert (last_call().cache_hit, last_call().used_fallback) == (True, False)


def test_skip_neither_reads_nor_fills(make_local_stack, provider):
    client = make_local_stack(Cache()).wrap(provider.openai())
    provider.script(*(Reply(text=text) for text in "abc"))

    def text():
        return ask(client).choices[0].message.content

    with Cache.skip():
        assert text() == "a"
    assert text() == "b"
    with Cache.skip():
        assert text() == "c"
    assert text() == "b"


def test_100_identical_calls_on_threads_send_one_request(make_stack, provider):
    client = make_stack(Cache(), Budget(daily=1)).wrap(provider.openai())
    # A reply that is too large to keep shows that the calls share it in flight.
    provider.always(Reply(text="x" * 1_000_001, chunks=1, output_tokens=5, delay=1))
    together = threading.Barrier(100)

    def one(_):
        together.wait()
        return ask(client), last_call()

    with ThreadPoolExecutor(100) as pool:
        replies, records = zip(*pool.map(one, range(100)), strict=True)

    assert provider.count() == 1
    assert len({id(reply.choices[0].message) for reply in replies}) == 100
    assert sum(record.cache_hit for record in records) == 99


def test_100_identical_calls_on_several_loops_send_one_request(make_stack, provider):
    stack = make_stack(Cache())
    provider.always(Reply(delay=0.3))

    async def many():
        async with stack.wrap(provider.async_openai()) as client:
            return await asyncio.gather(*(ask(client) for _ in range(25)))

    with ThreadPoolExecutor(4) as pool:
        replies = [r for batch in pool.map(lambda _: asyncio.run(many()), range(4)) for r in batch]

    assert (len(replies), provider.count()) == (100, 1)


@pytest.mark.parametrize("fate", ["fails", "is cancelled"])
async def test_a_follower_takes_over_when_the_leader(make_local_stack, provider, fate):
    client = make_local_stack(Cache(), Retry(attempts=1)).wrap(provider.async_openai())
    release = threading.Event()
    provider.script(Reply(status=500, wait_for=release))
    leader = asyncio.ensure_future(ask(client))
    await asyncio.to_thread(provider.wait_for_requests, 1)
    followers = [asyncio.ensure_future(ask(client)) for _ in range(10)]
    await asyncio.sleep(0.1)
    followers.pop().cancel()
    release.set() if fate == "fails" else leader.cancel()

    assert all(reply.choices for reply in await asyncio.gather(*followers))
    assert isinstance((await asyncio.gather(leader, return_exceptions=True))[0], BaseException)
    assert provider.count() == 2
    release.set()


async def test_in_an_outage_followers_do_not_fail_one_after_another(make_local_stack, provider):
    client = make_local_stack(Cache(), Retry(attempts=1)).wrap(provider.async_openai())
    release = threading.Event()
    provider.script(Reply(status=500, delay=0.2), Reply(status=500))
    provider.always(Reply(status=500, wait_for=release))
    calls = asyncio.gather(*(ask(client) for _ in range(8)), return_exceptions=True)

    await asyncio.to_thread(provider.wait_for_requests, 8)
    release.set()
    assert len({error.record.id for error in await calls}) == 8


async def test_a_follower_keeps_its_own_deadline_and_never_blocks_its_leader(
    make_local_stack, provider
):
    stack, release = make_local_stack(Timeout(total=30), Cache()), threading.Event()
    client = stack.wrap(provider.async_openai())
    provider.script(Reply(wait_for=release))
    leader = asyncio.ensure_future(ask(client))
    await asyncio.to_thread(provider.wait_for_requests, 1)

    with pytest.raises(DeadlineExceededError, match="identical"), stack.run("job", timeout=0.05):
        await ask(client)
    assert ask(stack.wrap(provider.openai())).choices  # blocking, on the leader's own loop
    release.set()
    assert (await leader).choices


def test_the_oldest_replies_make_room(make_stack, provider, clock):
    client = make_stack(Cache(max_bytes=20_000), clock=clock).wrap(provider.openai())
    provider.always(Reply(text="x" * 3000))
    for number in range(12):
        ask(client, str(number))
        clock.advance(1)

    hits = [ask(client, str(n)) and last_call().cache_hit for n in reversed(range(12))]
    assert hits == [True] * 5 + [False] * 7


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_it_never_crowds_the_ledgers_out_of_redis(provider, policy):
    provider.always(Reply(text="x" * 100_000, output_tokens=5))
    with RedisServer() as server, server.client() as redis:
        redis.config_set("maxmemory", 5_000_000, "maxmemory-policy", policy)
        with Stack(Cache(), Budget(daily=1), store=server.url) as stack:
            client = stack.wrap(provider.openai())
            costs = [ask(client, str(number)) and last_call().total_cost for number in range(60)]
            ask(client, "59")

            assert last_call().cache_hit
            assert stack.budgets.status()[0].spent == sum(costs)
            assert redis.info()["evicted_keys"] == 0


def test_calls_carry_on_while_the_store_is_away(provider):
    with RedisServer() as server:
        stack = Stack(Cache(), store=server.url)
        client = stack.wrap(provider.openai())
        ask(client)
        stack.flush()
    with stack:
        assert all(ask(client).choices for _ in range(5))
    assert provider.count() == 6


def test_the_request_inside_a_function_is_cached_and_a_hit_is_not_charged(make_stack, provider):
    stack, client, prompt = make_stack(Cache(), Budget(daily=1)), provider.openai(), ["Hi"]

    @stack
    def with_model(model="gpt-4o"):
        return ask(client, prompt[0], model)

    @stack
    def without():
        return ask(client, prompt[0])

    @stack
    def chunks(model="gpt-4o"):
        yield from ask(client, stream=True, stream_options={"include_usage": True})

    paid = with_model() and last_call().total_cost
    for function in (with_model, without):
        assert function().choices
        assert (last_call().cache_hit, last_call().total_cost) == (True, 0)
    assert list(chunks()) == list(chunks())
    assert stack.budgets.status()[0].spent == 2 * paid
    prompt[0] = "Ho"
    with_model()
    assert provider.count() == 3


def test_an_opaque_functions_json_result_is_cached_for_that_function_alone(make_local_stack):
    stack, runs = make_local_stack(Cache()), []

    def make(result):
        @stack(model="gpt-4o")
        def answer(text):
            runs.append(text)
            return result

        return answer

    one, two, odd = make({"n": [1]}), make({"n": [2]}), make({"n": (3,)})

    assert [f("a") for f in (one, two, one, two)] == [{"n": [1]}, {"n": [2]}] * 2
    assert len(runs) == 2
    assert [odd("a"), odd("a"), one(object())] == [{"n": (3,)}, {"n": (3,)}, {"n": [1]}]
    assert len(runs) == 5


def test_a_functions_nameless_arguments_and_private_state_are_in_the_key(make_local_stack):
    class Account(BaseModel):
        _owner: str

    stack, ann, bob = make_local_stack(Cache()), Account(), Account()
    ann._owner, bob._owner = "Ann", "Bob"
    join = stack(model="gpt-4o")(lambda *words: " ".join(words))
    owner = stack(model="gpt-4o")(lambda account: account._owner)

    assert [owner(ann), owner(bob)] == ["Ann", "Bob"]
    assert [join("a"), join("b"), join("a")] == ["a", "b", "a"]
    assert last_call().cache_hit


@pytest.mark.parametrize("first", ["answers", "falls back"])
async def test_stacks_share_a_request_but_not_a_fallbacks_reply(make_stack, provider, first):
    # Nothing fits in the store, so only the request can be shared.
    cache, release = Cache(max_reply_bytes=1), threading.Event()
    stacks = make_stack(cache, Fallback("gpt-4o-mini"), Retry(attempts=1)), make_stack(cache)
    one, other = (stack.wrap(provider.async_openai()) for stack in stacks)
    provider.script(Reply(status=200 if first == "answers" else 500, wait_for=release))
    leader = asyncio.ensure_future(ask(one))
    await asyncio.to_thread(provider.wait_for_requests, 1)
    asyncio.get_running_loop().call_later(0.2, release.set)

    assert (await ask(other)).model == "gpt-4o"
    assert (await leader).choices
    assert provider.count() == (1 if first == "answers" else 3)


def test_a_function_first_called_with_its_request_cached_spends_nothing(make_stack, provider):
    stack, client = make_stack(Cache(), Budget(daily=1)), provider.openai()
    paid = ask(stack.wrap(client)) and last_call().total_cost

    assert stack(lambda model: ask(client, model=model))("gpt-4o").choices

    ledger = stack.budgets.status()[0]
    assert (ledger.spent, ledger.held, last_call().cache_hit) == (paid, 0, True)


def test_a_hit_that_a_function_hands_on_is_not_charged(make_local_stack, provider):
    stack = make_local_stack(Cache(), Budget(daily=1))
    client = stack.wrap(provider.openai())
    paid = ask(client) and last_call().total_cost

    @stack
    def on_a_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(ask, client).result()

    assert on_a_thread().choices
    assert stack.budgets.status()[0].spent == paid


def test_a_reply_with_any_choice_cut_short_is_not_kept(make_local_stack, provider):
    client = make_local_stack(Cache()).wrap(provider.openai())
    whole = ask(provider.openai()).to_dict()
    whole["choices"].append({**whole["choices"][0], "index": 1, "finish_reason": "length"})
    provider.always(Reply(body=json.dumps(whole)))

    assert [ask(client, n=2) and last_call().cache_hit for _ in "ab"] == [False, False]
