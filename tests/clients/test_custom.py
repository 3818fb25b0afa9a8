import aiohttp
import pytest

from resilience import Budget, Fallback, Price, Retry, Usage, last_call, report_usage
from resilience.clients.custom import register_client


class BusyError(Exception):
    pass


class Acme:
    def __init__(self):
        self.asked = []

    def generate(self, prompt, model="acme-1", max_tokens=None):
        self.asked.append(model)
        if model == "acme-1":
            raise BusyError
        return {"text": prompt.upper(), "read": 100, "written": 10}

    async def agenerate(self, prompt, model="acme-1"):
        return self.generate(prompt, model)

    def stream(self, prompt, model="acme-1"):
        yield {"text": "first"}
        yield {"read": 100, "written": 10}

    async def astream(self, prompt, model="acme-1"):
        for chunk in self.stream(prompt, model):
            yield chunk


register_client(
    Acme,
    *("generate", "agenerate", "stream", "astream"),
    usage=lambda reply: Usage(reply["read"], reply["written"]),
    status=lambda error: 503 if isinstance(error, BusyError) else None,
)


@pytest.fixture
def stack(make_local_stack, clock):
    prices = dict.fromkeys(("acme-1", "acme-2"), Price(input=1, output=10))
    return make_local_stack(
        Fallback("acme-2"), Retry(attempts=2), Budget(daily=1), prices=prices, clock=clock
    )


async def test_a_registered_client_is_wrapped_and_seen(stack):
    bare = Acme()
    client = stack.wrap(bare)

    assert isinstance(client, Acme)
    assert client.generate("hi")["text"] == "HI"
    assert (await client.agenerate("hi"))["text"] == "HI"
    assert stack(lambda: bare.generate("hi")["text"])() == "HI"

    assert bare.asked == ["acme-1", "acme-1", "acme-2"] * 3
    assert str(stack.budgets.status()[0].spent) == "0.0006"
    with pytest.raises(BusyError):
        bare.generate("hi")


async def test_its_streams_are_charged(stack):
    client = stack.wrap(Acme())

    assert len(list(client.stream("hi"))) == 2
    assert len([chunk async for chunk in client.astream("hi")]) == 2

    assert (last_call().total_tokens, last_call().cost_estimated) == (110, False)
    assert str(stack.budgets.status()[0].spent) == "0.0004"


def test_a_misspelt_method_is_named():
    with pytest.raises(TypeError, match="no method 'generat'"):
        register_client(Acme, "generat")


async def test_an_aiohttp_response_gives_its_usage(make_local_stack, provider):
    @make_local_stack()
    async def ask(model, messages):
        url, body = (
            f"{provider.openai_url}/chat/completions",
            {"model": model, "messages": messages},
        )
        async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
            await response.json()
            report_usage(response)

    await ask("gpt-4o", [{"role": "user", "content": "Hi"}])

    assert (last_call().total_tokens, last_call().cost_estimated) == (15, False)
