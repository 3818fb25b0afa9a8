"""The stack that a careful team writes from tenacity, pybreaker, limits, Redis and Prometheus.

It makes six round trips: the breaker's state, two rate limits, the budgets in one MGET, the spend
in one pipeline, and the breaker's reset. The sync and async forms are written out, as they would
be, so that neither pays for sharing code with the other.
"""

import time
import uuid

import limits
import limits.aio.storage
import limits.aio.strategies
import openai
import pybreaker
import redis
import redis.asyncio
import tenacity
from prometheus_client import CollectorRegistry, Counter, Histogram

from tests.bench.settings import ROOMY
from tests.bench.timing import Contender
from tests.bench.workload import MODEL, SPARE, TENANT

USD_PER_TOKEN = {MODEL: (2.5e-6, 10e-6), SPARE: (0.15e-6, 0.6e-6)}
TRANSIENT = (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError)
KEEP_SECONDS = 35 * 86_400

retrying = tenacity.retry(
    stop=tenacity.stop_after_attempt(3) | tenacity.stop_after_delay(120),
    wait=tenacity.wait_random_exponential(multiplier=0.5, max=8),
    retry=tenacity.retry_if_exception_type(TRANSIENT),
    reraise=True,
)


class OverLimitError(Exception):
    pass


class _Shared:
    def __init__(self, url, send, allowed=ROOMY, name=None):
        """Those with the same `name` share their state, as the workers of a fleet do."""
        self.send, self.allowed, self.name = send, allowed, name or uuid.uuid4().hex[:8]
        timeouts = dict.fromkeys(
            ("socket_timeout", "socket_connect_timeout"), allowed.redis_timeout
        )
        self.options = {"max_connections": 1000, **timeouts}
        self.redis = redis.Redis.from_url(url, **self.options)
        self.breakers = {model: self._breaker(model) for model in USD_PER_TOKEN}
        self.rpm = limits.RateLimitItemPerMinute(allowed.rpm)
        self.tpm = limits.RateLimitItemPerMinute(allowed.tpm)
        registry = CollectorRegistry()
        self.calls = Counter("calls", "Calls", ["model", "status"], registry=registry)
        self.tokens = Counter("tokens", "Tokens", ["model", "kind"], registry=registry)
        self.cost = Counter("cost", "USD", ["model"], registry=registry)
        self.latency = Histogram("latency", "Seconds", ["model"], registry=registry)

    def _breaker(self, model):
        storage = pybreaker.CircuitRedisStorage("closed", self.redis, f"{self.name}:{model}")
        return pybreaker.CircuitBreaker(
            fail_max=self.allowed.errors,
            reset_timeout=self.allowed.cooldown,
            exclude=[openai.BadRequestError],
            state_storage=storage,
        )

    def budget_keys(self, tenant):
        day = time.strftime("%Y-%m-%d", time.gmtime())
        return [f"{self.name}:usd:{scope}" for scope in (day, day[:7], f"{day}:{tenant}")]

    def check_budgets(self, spent):
        daily, monthly, _soft = (float(amount or 0) for amount in spent)
        if daily >= self.allowed.daily or monthly >= self.allowed.daily * 20:
            raise OverLimitError("budget")

    def charge(self, pipeline, keys, model, reply, started):
        usage = reply.usage
        input_rate, output_rate = USD_PER_TOKEN[model]
        cost = usage.prompt_tokens * input_rate + usage.completion_tokens * output_rate
        self.calls.labels(model, "ok").inc()
        self.tokens.labels(model, "input").inc(usage.prompt_tokens)
        self.tokens.labels(model, "output").inc(usage.completion_tokens)
        self.cost.labels(model).inc(cost)
        self.latency.labels(model).observe(time.perf_counter() - started)
        for key in keys:
            pipeline.incrbyfloat(key, cost).expire(key, KEEP_SECONDS)
        return pipeline.execute()

    def spent(self):
        return float(self.redis.get(self.budget_keys(TENANT)[0]) or 0)


def _tokens(request):
    return sum(len(each["content"]) for each in request["messages"]) // 4 + request["max_tokens"]


class HandBuilt(_Shared):
    def __init__(self, url, *args, **options):
        super().__init__(url, *args, **options)
        storage = limits.storage.RedisStorage(url, **self.options)
        self.limiter = limits.strategies.SlidingWindowCounterRateLimiter(storage)

    def __call__(self, model, tenant=TENANT, **request):
        for name in (model, *self.allowed.fallbacks):
            try:
                return self.attempt(name, tenant, request)
            except (*TRANSIENT, pybreaker.CircuitBreakerError) as error:
                self.calls.labels(name, "error").inc()
                last = error
        raise last

    @retrying
    def attempt(self, model, tenant, request):
        keys, hit = self.budget_keys(tenant), self.limiter.hit
        self.check_budgets(self.redis.mget(keys))
        if not (
            hit(self.rpm, self.name, "rpm", model)
            and hit(self.tpm, self.name, "tpm", model, cost=_tokens(request))
        ):
            raise OverLimitError("rate")
        started = time.perf_counter()
        # Unlike pybreaker's decorator, this holds no lock during the request.
        with self.breakers[model].calling():
            reply = self.send(model=model, **request)
        self.charge(self.redis.pipeline(transaction=False), keys, model, reply, started)
        return reply


class AsyncHandBuilt(_Shared):
    """pybreaker has no asyncio form, so its two round trips block the loop."""

    def __init__(self, url, *args, **options):
        super().__init__(url, *args, **options)
        self.async_redis = redis.asyncio.Redis.from_url(url, **self.options)
        storage = limits.aio.storage.RedisStorage(
            f"async+{url}", implementation="redispy", **self.options
        )
        self.limiter = limits.aio.strategies.SlidingWindowCounterRateLimiter(storage)

    async def __call__(self, model, tenant=TENANT, **request):
        for name in (model, *self.allowed.fallbacks):
            try:
                return await self.attempt(name, tenant, request)
            except (*TRANSIENT, pybreaker.CircuitBreakerError) as error:
                self.calls.labels(name, "error").inc()
                last = error
        raise last

    @retrying
    async def attempt(self, model, tenant, request):
        keys, hit = self.budget_keys(tenant), self.limiter.hit
        self.check_budgets(await self.async_redis.mget(keys))
        if not (
            await hit(self.rpm, self.name, "rpm", model)
            and await hit(self.tpm, self.name, "tpm", model, cost=_tokens(request))
        ):
            raise OverLimitError("rate")
        started = time.perf_counter()
        with self.breakers[model].calling():
            reply = await self.send(model=model, **request)
        pipeline = self.async_redis.pipeline(transaction=False)
        if request.get("stream"):
            return self._charged_at_end(reply, pipeline, keys, model, started)
        await self.charge(pipeline, keys, model, reply, started)
        return reply

    async def _charged_at_end(self, stream, pipeline, keys, model, started):
        async with stream:
            async for chunk in stream:
                if chunk.usage:
                    await self.charge(pipeline, keys, model, chunk, started)
                yield chunk


def contender(url, send, is_async, request, allowed=ROOMY):
    stack = (AsyncHandBuilt if is_async else HandBuilt)(url, send, allowed)
    return Contender(lambda: stack(**request))
