"""One worker of a fleet, of each contender, behind one interface."""

import asyncio
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from tests.bench import litellm_router, ours, workload
from tests.bench.hand_built import AsyncHandBuilt
from tests.bench.lineup import HAND_BUILT, OURS, ROUTER

FLEET = "fleet"


class Worker(NamedTuple):
    create: Callable
    spent: Callable
    """Async: the USD that its daily budget has counted."""

    async def start(self, word, **options):
        """`word` begins the prompt, and tells the provider what to do."""
        prompt = [{"role": "user", "content": f"{word} {workload.text(1000)}"}]
        return await self.create(**workload.request(prompt, **options))

    async def succeeds(self, word):
        try:
            await self.start(word)
        except Exception:
            return False
        return True

    async def at_once(self, count, word):
        return await asyncio.gather(*(self.succeeds(word) for _ in range(count)))


@contextmanager
def _ours(url, provider, limits):
    with ours.full_stack(url, limits, FLEET) as stack:

        async def spent():
            await stack.aflush()
            return stack.budgets.status()[0].spent

        client = stack.wrap(provider.async_openai())
        yield Worker(ours.labelled(client.chat.completions.create, True), spent)


@contextmanager
def _hand_built(url, provider, limits):
    client = provider.async_openai(max_retries=0, timeout=120)
    stack = AsyncHandBuilt(url, client.chat.completions.create, limits, FLEET)
    yield Worker(stack, lambda: asyncio.to_thread(stack.spent))


@contextmanager
def _router(url, provider, limits):
    with litellm_router.router(url, provider, limits, FLEET) as router:

        async def spent():
            await asyncio.sleep(0.1)
            await litellm_router.logged()
            return await router.health().store.async_get_cache("provider_spend:openai:1d") or 0

        yield Worker(router.acompletion, spent)


WORKERS = {OURS: _ours, HAND_BUILT: _hand_built, ROUTER: _router}
