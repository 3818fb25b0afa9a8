"""WebSockets and hosted agents, which cost money without an ordinary model request."""

import threading

import boto3
import pytest
from websockets.sync.server import serve

from resilience import Budget, UnknownPriceError, last_call
from resilience.testing import Reply
from tests.clients.test_sdk_surface import sync_and_async, within
from tests.clients.ways import openai_client

SOCKETS = {
    "responses": lambda client: client.responses.connect(),
    "realtime": lambda client: client.realtime.connect(model="gpt-realtime"),
}


@pytest.fixture
def socket_url():
    def answer(connection):
        for _ in connection:
            connection.send('{"setupComplete": {}}')

    with serve(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@sync_and_async
@pytest.mark.parametrize("connect", SOCKETS.values(), ids=SOCKETS)
async def test_an_openai_socket_never_passes_as_free(
    make_local_stack, provider, socket_url, connect, is_async
):
    bare = openai_client(provider, is_async, websocket_base_url=socket_url)
    hard = make_local_stack(Budget(daily=10))

    with pytest.raises(UnknownPriceError):
        await within(connect(hard.wrap(bare)), repr)
    with hard.run("socket"), pytest.raises(UnknownPriceError):
        await within(connect(bare), repr)

    assert await within(connect(bare), repr)
    assert await within(connect(make_local_stack().wrap(bare)), repr)
    assert (last_call().status, last_call().total_cost) == ("success", None)


async def test_a_live_session_never_passes_as_free(
    make_local_stack, provider, socket_url, monkeypatch
):
    bare = provider.google()
    # The SDK insists on TLS whatever its base URL says.
    monkeypatch.setattr(type(bare._api_client), "_websocket_base_url", lambda *_: socket_url)
    bare._api_client._websocket_ssl_ctx = {}

    async def talk(client):
        async with client.aio.live.connect(model="gemini-2.5-flash") as session:
            await session.send_realtime_input(text="Hi")

    with pytest.raises(UnknownPriceError):
        await talk(make_local_stack(Budget(daily=10)).wrap(bare))

    await talk(bare)
    await talk(make_local_stack().wrap(bare))
    assert (last_call().status, last_call().total_cost) == ("success", None)


def test_a_bedrock_agent_never_passes_as_free(make_local_stack, provider):
    agents = boto3.client("bedrock-agent-runtime", endpoint_url=provider.url)
    provider.always(Reply(body={"output": {"text": "Hello"}, "sessionId": "id"}))

    with make_local_stack(Budget(daily=10)).run("agent"), pytest.raises(UnknownPriceError):
        agents.retrieve_and_generate(input={"text": "Hi"})
    with make_local_stack().run("agent"):
        assert agents.retrieve_and_generate(input={"text": "Hi"})["output"] == {"text": "Hello"}
        assert (provider.count(), last_call().total_cost) == (1, None)
