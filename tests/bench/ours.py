"""This library as a contender: every layer, with metrics and history on."""

import uuid

from resilience import Breaker, Budget, Fallback, RateLimit, Retry, Stack, Timeout, context
from tests.bench.settings import ROOMY
from tests.bench.timing import Contender
from tests.bench.workload import TENANT


def full_stack(store, limits=ROOMY, name=None, **options):
    """`store=None` is the embedded store. Those with the same `name` share their state."""
    return Stack(
        Timeout(total=120, first_token=20, idle=30),
        *map(Fallback, limits.fallbacks),
        Retry(attempts=3),
        Breaker(errors=limits.errors, within=60, cooldown=limits.cooldown),
        RateLimit(rpm=limits.rpm, tpm=limits.tpm, max_wait=0),
        Budget(daily=limits.daily, monthly=limits.daily * 20),
        Budget(daily=limits.daily, per="tenant", enforcement="soft"),
        store=store,
        namespace=name or uuid.uuid4().hex[:8],
        **options,
    )


def labelled(function, is_async):
    """Names the tenant for each call, as a request handler would."""

    def call(**request):
        with context(tenant=TENANT):
            return function(**request)

    async def call_async(**request):
        with context(tenant=TENANT):
            return await function(**request)

    return call_async if is_async else call


def contender(stack, function, is_async, request):
    call = labelled(function, is_async)
    return Contender(lambda: call(**request), stack.flush)
