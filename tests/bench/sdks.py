"""Each client, bare and through the stack. A new client is one more row of `SDKS`."""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from resilience.testing import Reply
from tests.bench import litellm_router, ours, workload
from tests.bench.lineup import BARE, OURS
from tests.bench.timing import Contender
from tests.bench.workload import MAX_TOKENS, MODEL, NOWHERE, REPLY, replaying


def _openai(is_async, reply, provider):
    return workload.openai_client(is_async, reply)


def _anthropic(is_async, reply, provider):
    build = NOWHERE.async_anthropic if is_async else NOWHERE.anthropic
    return build(http_client=replaying(is_async, reply), max_retries=0)


def _google(is_async, reply, provider):
    option = "httpx_async_client" if is_async else "httpx_client"
    return NOWHERE.google(**{option: replaying(is_async, reply)})


def _chat(client, text, cap, stream, is_async):
    return client.chat.completions.create, _messages(MODEL, text, cap, stream)


def _messages(model, text, cap, stream):
    messages = [{"role": "user", "content": text}]
    return {"model": model, "messages": messages, "max_tokens": cap, "stream": stream}


def _responses(client, text, cap, stream, is_async):
    request = {"model": MODEL, "input": text, "max_output_tokens": cap, "stream": stream}
    return client.responses.create, request


def _claude(client, text, cap, stream, is_async):
    return client.messages.create, _messages("claude-sonnet-4-6", text, cap, stream)


def _gemini(client, text, cap, stream, is_async):
    models = (client.aio if is_async else client).models
    request = {"model": "gemini-2.5-flash", "contents": text, "config": {"max_output_tokens": cap}}
    return models.generate_content_stream if stream else models.generate_content, request


def _converse(client, text, cap, stream, is_async):
    request = {
        "modelId": "amazon.nova-pro-v1:0",
        "messages": [{"role": "user", "content": [{"text": text}]}],
        "inferenceConfig": {"maxTokens": cap},
    }
    events = lambda **request: client.converse_stream(**request)["stream"]  # noqa: E731
    return events if stream else client.converse, request


class Sdk(NamedTuple):
    client: Callable | None
    """None for litellm."""
    method: Callable | None
    modes: tuple[bool, ...] = (False, True)
    long_stream: int = 10_000
    """Fewer chunks for those that read slowly, so that a turn stays short."""


SDKS = {
    "OpenAI chat": Sdk(_openai, _chat),
    "OpenAI responses": Sdk(_openai, _responses),
    "Anthropic": Sdk(_anthropic, _claude),
    "Google": Sdk(_google, _gemini, long_stream=2000),
    "Bedrock": Sdk(lambda _, __, provider: provider.bedrock(), _converse, (False,)),
    "litellm": Sdk(None, None, long_stream=500),
}


@contextmanager
def pair(stack, sdk, is_async, provider, size=1000, chunks=None):
    """The bare client and ours. Given `chunks`, each reads a stream to its end."""
    shape = (workload.text(size), max(chunks or 0, MAX_TOKENS), bool(chunks))
    if sdk.client is None:
        name = "acompletion" if is_async else "completion"
        bare, guarded = getattr(litellm_router.litellm, name), getattr(stack, name)
        request = _messages(MODEL, *shape) | {"api_base": provider.openai_url, "api_key": "key"}
    else:
        client = sdk.client(is_async, Reply(chunks=chunks) if chunks else REPLY, provider)
        wrapped = stack.wrap(client)
        bare, request = sdk.method(client, *shape, is_async)
        guarded, _ = sdk.method(wrapped, *shape, is_async)
    calls = [partial(each, **request) for each in (bare, ours.labelled(guarded, is_async))]
    if chunks:
        calls = [partial(_read_async if is_async else _read, each) for each in calls]
    if sdk.client is None:
        build = partial(litellm_router.contender, is_async=is_async)
        yield {BARE: build(calls[0]), OURS: build(calls[1], flush=stack.flush)}
    else:
        yield {BARE: Contender(calls[0]), OURS: Contender(calls[1], stack.flush)}


def _read(start):
    return sum(1 for _ in start())


async def _read_async(start):
    count = 0
    async for _ in await start():
        count += 1
    return count
