"""Every way to reach a model, behind one interface. A new client is one more row of `WAYS`."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

HELLO = "Hello from the fake provider."
MESSAGES = [{"role": "user", "content": "Hi"}]
GPT = ("gpt-4o", "gpt-4o-mini")
CLAUDE = ("claude-sonnet-4-6", "claude-haiku-4-5")
BEDROCK_CLAUDE = ("us.anthropic.claude-sonnet-4-6", "us.anthropic.claude-haiku-4-5-20251001-v1:0")
GEMINI = ("gemini-2.5-flash", "gemini-2.5-flash-lite")
NOVA = ("amazon.nova-pro-v1:0", "amazon.nova-lite-v1:0")


async def result(value):
    return await value if inspect.isawaitable(value) else value


def openai_client(provider, is_async, **options):
    return (provider.async_openai if is_async else provider.openai)(**options)


def anthropic_client(provider, is_async, **options):
    return (provider.async_anthropic if is_async else provider.anthropic)(**options)


def azure_client(provider, is_async, **options):
    import openai

    kind = openai.AsyncAzureOpenAI if is_async else openai.AzureOpenAI
    return kind(azure_endpoint=provider.url, api_key="key", api_version="2024-10-21", **options)


def claude_on_bedrock(provider, is_async):
    import anthropic

    kind = anthropic.AsyncAnthropicBedrock if is_async else anthropic.AnthropicBedrock
    return kind(base_url=provider.url, aws_region="us-east-1")


def claude_on_vertex(provider, is_async):
    import anthropic

    kind = anthropic.AsyncAnthropicVertex if is_async else anthropic.AnthropicVertex
    return kind(base_url=provider.url, region="global", project_id="p", access_token="token")


def google_client(provider, is_async):
    client = provider.google(retry_options={"attempts": 3})
    client.aio.owners = [client]  # a dropped client closes its connections
    return client.aio if is_async else client


def chat(client, model, stream):
    return client.chat.completions.create(model=model, messages=MESSAGES, stream=stream)


def respond(client, model, stream):
    return client.responses.create(model=model, input="Hi", stream=stream)


def message(client, model, stream):
    return client.messages.create(model=model, messages=MESSAGES, max_tokens=200, stream=stream)


def generate(client, model, stream):
    method = client.models.generate_content_stream if stream else client.models.generate_content
    return method(model=model, contents="Hi")


def converse(client, model, stream):
    messages = [{"role": "user", "content": [{"text": "Hi"}]}]
    if stream:
        return client.converse_stream(modelId=model, messages=messages)["stream"]
    return client.converse(modelId=model, messages=messages)


def chat_text(reply):
    if not reply.choices:
        return ""
    choice = reply.choices[0]
    return (getattr(choice, "delta", None) or choice.message).content or ""


def response_text(reply):
    if hasattr(reply, "output"):
        return reply.output_text
    return reply.delta if reply.type == "response.output_text.delta" else ""


def message_text(reply):
    if reply.type == "message":
        return reply.content[0].text
    return getattr(reply.delta, "text", "") if reply.type == "content_block_delta" else ""


def converse_text(reply):
    if "output" in reply:
        return reply["output"]["message"]["content"][0]["text"]
    return reply.get("contentBlockDelta", {}).get("delta", {}).get("text", "")


@dataclass(frozen=True)
class Way:
    models: tuple[str, str]
    client: Callable | None
    """None for litellm."""
    ask: Callable | None
    text: Callable
    prefix: str = ""
    has_async: bool = True


WAYS = {
    "openai-chat": Way(GPT, openai_client, chat, chat_text),
    "openai-responses": Way(GPT, openai_client, respond, response_text),
    "azure": Way(GPT, azure_client, chat, chat_text),
    "anthropic": Way(CLAUDE, anthropic_client, message, message_text),
    "anthropic-bedrock": Way(BEDROCK_CLAUDE, claude_on_bedrock, message, message_text),
    "anthropic-vertex": Way(CLAUDE, claude_on_vertex, message, message_text),
    "google": Way(GEMINI, google_client, generate, lambda reply: reply.text or ""),
    "bedrock": Way(NOVA, lambda p, _: p.bedrock(), converse, converse_text, has_async=False),
    "litellm-openai": Way(GPT, None, None, chat_text, "openai/"),
    "litellm-anthropic": Way(CLAUDE, None, None, chat_text, "anthropic/"),
    "litellm-gemini": Way(GEMINI, None, None, chat_text, "gemini/"),
}

ROWS = [
    pytest.param((way, is_async), id=f"{name}-{'async' if is_async else 'sync'}")
    for name, way in WAYS.items()
    for is_async in (False, True)
    if way.has_async or not is_async
]


class Caller:
    """Calls one way, sync or async, through a wrapped client or with a bare one in a run."""

    def __init__(self, row, provider):
        self.way, self.is_async = row
        self.provider = provider
        self.model, self.spare = self.way.models
        self.fallback = self.way.prefix + self.spare
        self.seen = ""

    def using(self, stack, wrapped=True):
        self._stack, self._wrapped = stack, wrapped
        if self.way.client is not None:
            client = self.way.client(self.provider, self.is_async)
            self.client = stack.wrap(client) if wrapped else client
        return self

    async def start(self, stream):
        with nullcontext() if self._wrapped else self._stack.run("test"):
            if self.way.client is not None:
                return await result(self.way.ask(self.client, self.model, stream))
            import litellm

            owner = self._stack if self._wrapped else litellm
            method = owner.acompletion if self.is_async else owner.completion
            model = self.way.prefix + self.model
            return await result(method(model=model, messages=MESSAGES, stream=stream))

    async def text(self, stream):
        """The whole reply's text. `seen` has what arrived before an error."""
        self.seen = ""
        reply = await self.start(stream)
        if not stream:
            return self.way.text(reply)
        if self.is_async:
            async for chunk in reply:
                self.seen += self.way.text(chunk)
        else:
            for chunk in reply:
                self.seen += self.way.text(chunk)
        return self.seen

    async def read(self, stream, count):
        """Read a stream as far as its `count`th piece of text."""
        chunks = aiter(stream) if self.is_async else iter(stream)
        while count:
            count -= bool(self.way.text(await anext(chunks) if self.is_async else next(chunks)))

    async def close(self, stream):
        await stream.aclose() if self.is_async else stream.close()
