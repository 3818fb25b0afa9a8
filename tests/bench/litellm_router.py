"""litellm's Router on Redis, with retries, a fallback, cooldowns, rate limits and a budget."""

import asyncio
import logging
import time
import uuid
from contextlib import contextmanager

import litellm
from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER

from tests.bench.settings import ROOMY
from tests.bench.timing import Contender, complete
from tests.bench.workload import MODEL, SPARE

litellm.suppress_debug_info = True
for logger in ("LiteLLM", "LiteLLM Router"):
    logging.getLogger(logger).setLevel(logging.CRITICAL)


@contextmanager
def router(url, provider, limits=ROOMY, name=None):
    """Those with the same `name` share their state, as the workers of a fleet do."""
    name = name or uuid.uuid4().hex[:8]
    deployments = [
        {
            "model_name": model,
            "litellm_params": {
                "model": f"openai/{model}",
                "api_base": provider.openai_url,
                "api_key": "key",
                "rpm": limits.rpm,
                "tpm": limits.tpm,
            },
            "model_info": {"id": f"{name}-{model}"},
        }
        for model in (MODEL, SPARE)
    ]

    # Its budgets can be set up only inside a running loop.
    async def build():
        return litellm.Router(
            model_list=deployments,
            redis_url=url,
            cache_kwargs={"socket_timeout": limits.redis_timeout},
            routing_strategy="simple-shuffle",  # the one that its docs advise for speed
            optional_pre_call_checks=["enforce_model_rate_limits", "router_budget_limiting"],
            provider_budget_config={"openai": {"budget_limit": limits.daily, "time_period": "1d"}},
            num_retries=2,
            timeout=120,
            fallbacks=[{MODEL: list(limits.fallbacks)}] if limits.fallbacks else [],
            allowed_fails=limits.errors - 1,
            cooldown_time=limits.cooldown,
        )

    async def retire(built):
        await logged()
        built.retire()
        await asyncio.sleep(0.05)

    built = complete(build())
    complete(asyncio.sleep(0.3))  # for the tasks that it starts, which connect to Redis
    try:
        yield built
    finally:
        complete(retire(built))


async def logged():
    """litellm does its accounting in tasks, after it has answered."""
    await asyncio.sleep(0.005)
    await GLOBAL_LOGGING_WORKER.flush()


def contender(call, is_async=True, flush=None):
    """For any call that goes through litellm."""

    async def finish():
        await logged() if is_async else time.sleep(0.005)  # sync calls are logged in threads
        if flush:
            flush()

    return Contender(call, finish)
