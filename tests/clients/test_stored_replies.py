"""`Route.dump` and `Route.load`, as a cache uses them."""

import json

import pytest

from resilience import Cache
from resilience.testing import Reply
from tests.clients.test_sdk_surface import CHAT, PARSERS, sync_and_async
from tests.clients.ways import HELLO, ROWS, Caller, openai_client, result


@pytest.fixture
def stack(make_local_stack):
    kept = []

    async def answers_with_the_first_reply(call, call_next):
        json.dumps(call.route.circumstances(call))
        if kept:
            return call.route.load(call, json.loads(kept[0]))
        reply = await call_next(call)
        kept.append(json.dumps(call.route.dump(call, reply)))
        return reply

    return make_local_stack(answers_with_the_first_reply)


@pytest.mark.parametrize("row", ROWS)
async def test_a_stored_reply_comes_back_in_the_clients_type(stack, provider, row):
    caller = Caller(row, provider).using(stack)

    first, second = await caller.start(stream=False), await caller.start(stream=False)

    assert (type(second), caller.way.text(second), provider.count()) == (type(first), HELLO, 1)


@sync_and_async
@pytest.mark.parametrize("api", PARSERS)
async def test_a_stored_reply_is_parsed_again(stack, provider, api, is_async):
    connect, parse = PARSERS[api]
    client = stack.wrap(connect(provider, is_async))
    provider.always(Reply(text='{"name": "Oslo"}'))

    first, second = await result(parse(client)), await result(parse(client))

    assert (repr(second), provider.count()) == (repr(first), 1)


def test_a_stored_reply_suits_each_way_of_asking(stack, provider):
    completions = stack.wrap(openai_client(provider, False)).chat.completions

    completions.parse(**CHAT)

    assert not hasattr(completions.create(**CHAT).choices[0].message, "parsed")
    assert completions.with_raw_response.create(**CHAT).parse().choices[0].message.content == HELLO


def test_stored_embeddings_keep_their_encoding(stack, provider):
    asked = {"model": "text-embedding-3-small", "input": "Hi"}
    embeddings = stack.wrap(provider.openai()).embeddings

    assert embeddings.create(**asked).data == embeddings.create(**asked).data
    expected = provider.openai().embeddings.create(**asked, encoding_format="base64")
    assert embeddings.create(**asked, encoding_format="base64").data == expected.data


@pytest.mark.parametrize("row", [row for row in ROWS if row.id != "bedrock-sync"])
async def test_a_stored_stream_comes_back(make_local_stack, provider, row):
    caller = Caller(row, provider).using(make_local_stack(Cache(ttl=60)))

    assert [await caller.text(stream=True) for _ in range(2)] == [HELLO, HELLO]
    assert provider.count() == 1
