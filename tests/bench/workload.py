"""The requests that every contender sends, and clients that answer them with no network."""

from functools import cache

import httpx2

from resilience.testing import FakeProvider, Reply
from resilience.testing.endpoints import Endpoints

MODEL, SPARE = "gpt-4o", "gpt-4o-mini"
TENANT = "acme"
MAX_TOKENS = 200
REPLY = Reply(input_tokens=250, output_tokens=50)
CALL_TOKENS, CALL_COST = 300, 0.001125
ENGLISH = "The quick brown fox jumps over the lazy dog. "
OTHER_SCRIPTS = "Съешь ещё этих булок. 敏捷的狐狸跳过懒狗。مرحبا بالعالم 🙂 "

# Never connected to: the transport answers.
NOWHERE = Endpoints("http://127.0.0.1:9")


def text(size, sample=ENGLISH):
    """About `size` bytes of UTF-8."""
    data = sample.encode()
    return (data * (size // len(data) + 1))[:size].decode(errors="ignore")


def messages(size=1000, count=1, sample=ENGLISH):
    roles = ("user", "assistant")
    return [
        {"role": roles[(count - 1 - index) % 2], "content": text(size // count, sample)}
        for index in range(count)
    ]


def request(prompt=None, **options):
    return {"model": MODEL, "messages": prompt or messages(), "max_tokens": MAX_TOKENS, **options}


def replaying(is_async, reply=REPLY):
    """An HTTP client that gets its first answer from a fake provider, and repeats it from memory.

    The body comes in pieces of a network read's size, so that a stream is parsed as it arrives.
    """
    recorded = []

    def answer(request):
        if not recorded:
            with FakeProvider() as provider:
                provider.always(reply)
                url = provider.url + request.url.raw_path.decode()
                real = httpx2.post(url, content=request.content)
            body = real.content
            pieces = [body[start : start + 16_384] for start in range(0, len(body), 16_384)]
            recorded.extend([{"content-type": real.headers["content-type"]}, pieces])
        headers, pieces = recorded
        return httpx2.Response(200, headers=headers, stream=_Body(pieces))

    kind = httpx2.AsyncClient if is_async else httpx2.Client
    return kind(transport=httpx2.MockTransport(answer))


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, pieces):
        self._pieces = pieces

    def __iter__(self):
        return iter(self._pieces)

    async def __aiter__(self):
        for piece in self._pieces:
            yield piece


def openai_client(is_async, reply=REPLY):
    build = NOWHERE.async_openai if is_async else NOWHERE.openai
    return build(http_client=replaying(is_async, reply), max_retries=0)


@cache
def completion():
    return openai_client(False).chat.completions.create(**request())


def instant(is_async):
    """A function that stands for a model call and takes no time, so all time is added time."""
    reply = completion()

    def ask(model, messages, max_tokens):
        return reply

    async def ask_async(model, messages, max_tokens):
        return reply

    return ask_async if is_async else ask
