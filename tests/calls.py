"""Calls of a known cost, for tests of the gates and layers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from resilience import Price, RefusedError, Usage
from resilience.testing import Reply

MESSAGES = [{"role": "user", "content": "Hello"}]
PRICES = {name: Price(input=100, output=0) for name in "abc"} | {"free": Price(input=0, output=0)}
DIME = Decimal("0.1")
DIMES = {"prices": PRICES, "estimate": Usage(input_tokens=1000)}
"""Stack options under which every call holds ten cents."""

PATIENT = {"store_timeout": 30}
"""For exact counts from a crowd, which can keep Redis off a busy machine's cores for longer than
the default timeout. That is an outage, in which each process decides for itself."""


def dime(**options):
    """A reply that costs ten cents."""
    return Reply(input_tokens=1000, output_tokens=0, **options)


def ask(client, model="a", **options):
    return client.chat.completions.create(model=model, messages=MESSAGES, **options)


def passes(function, *args, **options):
    """Whether the gates let a call through."""
    try:
        function(*args, **options)
    except RefusedError:
        return False
    return True


def passing_in_threads(count, function, *args):
    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(lambda _: passes(function, *args), range(count)))


def passing_in_tasks(count, function, *args):
    async def one():
        try:
            await function(*args)
        except RefusedError:
            return False
        return True

    async def all_at_once():
        return sum(await asyncio.gather(*(one() for _ in range(count))))

    return asyncio.run(all_at_once())


def figures(stack, **scope):
    """What the one budget with this scope has spent, held and unconfirmed."""
    (entry,) = stack.budgets.status(**scope)
    return entry.spent, entry.held, entry.unconfirmed
