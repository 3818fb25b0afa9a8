import pytest

from tests.command import resilience


@pytest.fixture
def run(store):
    """The command, on the store that `make_stack` uses."""
    return lambda *args, **options: resilience("--store", store, *args, **options)


@pytest.fixture
def ask(provider):
    """`ask(stack, **labels)` makes a real call, of 10 tokens in and 5 out, and gives its record."""
    from resilience import context, last_call

    with provider.openai() as sdk:

        def ask(stack, model="gpt-4o", **labels):
            messages = [{"role": "user", "content": "Hello"}]
            with context(**labels):
                stack.wrap(sdk).chat.completions.create(
                    model=model, messages=messages, max_tokens=5
                )
            stack.flush()
            return last_call()

        yield ask


@pytest.fixture
def dollar_calls():
    """Options under which each call holds and costs $1."""
    from resilience import Price, Usage

    prices = {"gpt-4o": Price(input=0, output=200_000)}
    return {"prices": prices, "estimate": Usage(input_tokens=10, output_tokens=5)}
