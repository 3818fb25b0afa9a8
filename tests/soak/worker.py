"""One process of the soak: threads and tasks that make every kind of call."""

import asyncio
import contextlib
import gc
import os
import random
import stat
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import anthropic
import openai

from resilience import (
    Breaker,
    Budget,
    Fallback,
    RateLimit,
    ResilienceError,
    Retry,
    Stack,
    StoreUnavailableError,
    Timeout,
    context,
)
from tests import loopback
from tests.soak.billing import PRICES, TOKENS

LEASE = 5
FILLER = "word " * TOKENS["input_tokens"]
THREADS, TASKS = 2, 2
FAILURES = (ResilienceError, openai.APIError, anthropic.APIError)


def build_stack(store, cap, **options):
    return Stack(
        Timeout(total=60),
        Fallback("spare"),
        Retry(base=0.01),
        Breaker(cooldown=1),
        RateLimit(rpm=1_000_000, concurrent=24),
        Budget(total=cap),
        Budget(total=cap, per="worker"),
        Budget(monthly=cap, per="tenant", enforcement="soft"),
        store=store,
        prices=PRICES,
        lease=LEASE,
        **options,
    )


class Worker:
    def __init__(self, name, store, cap, provider, progress):
        self.name, self.provider, self.progress = name, provider, progress
        self.chance, self.outcomes, self.memory = random.Random(name), Counter(), []
        self.estimated, self.estimates = Decimal(0), 0
        self.stack = build_stack(store, cap, sinks=[self.note])

    def note(self, record):
        self.outcomes[record.error_class or "success"] += 1
        for attempt in record.attempts:
            if attempt.cost_estimated:
                self.estimated += attempt.cost
                self.estimates += 1

    def request(self, kind):
        messages = [{"role": "user", "content": f"{self.name} {kind} {FILLER}"}]
        return {"model": "main", "messages": messages, "max_tokens": 10}

    def calls(self, *kinds):
        while self.progress.take():
            yield (
                self.chance.choice(kinds),
                context(worker=self.name, tenant=self.chance.randrange(200)),
            )

    def in_thread(self):
        with self.provider.openai() as plain, self.provider.anthropic() as other:
            chat, messages = (
                self.stack.wrap(plain).chat.completions,
                self.stack.wrap(other).messages,
            )
            decorated = self.stack(lambda request: plain.chat.completions.create(**request))
            kinds = ["plain", "anthropic", "decorated", "in-a-run", "stream"] * 4
            for kind, labels in self.calls(*kinds, "abandoned"):
                request = self.request(kind)
                try:
                    with labels:
                        if kind == "plain":
                            chat.create(**request)
                        elif kind == "anthropic":
                            messages.create(**request)
                        elif kind == "decorated":
                            decorated(request)
                        elif kind == "in-a-run":
                            with self.stack.run("job", max_cost=1):
                                chat.create(**request)
                        elif kind == "stream":
                            list(chat.create(**request, stream=True))
                        else:
                            next(chat.create(**request, stream=True))
                except FAILURES as error:
                    time.sleep(rest_after(error))

    async def in_task(self):
        async with self.provider.async_openai() as plain:
            chat = self.stack.wrap(plain).chat.completions
            for kind, labels in self.calls("plain", "plain", "stream"):
                try:
                    with labels:
                        reply = await chat.create(**self.request(kind), stream=kind == "stream")
                        if kind == "stream":
                            [chunk async for chunk in reply]
                except FAILURES as error:
                    await asyncio.sleep(rest_after(error))

    async def on_loop(self):
        tasks = [asyncio.create_task(self.in_task()) for _ in range(TASKS)]
        while (await asyncio.wait(tasks, timeout=1))[1]:
            self.memory.append(resident_mb())
        for task in tasks:
            task.result()

    def run(self):
        with ThreadPoolExecutor(THREADS) as pool:
            threads = [pool.submit(self.in_thread) for _ in range(THREADS)]
            asyncio.run(self.on_loop())
        for thread in threads:
            thread.result()
        gc.collect()
        self.stack.close()


def rest_after(error):
    """So that an outage, in which refusals are instant, does not use up the soak's calls."""
    return 0.25 if isinstance(error, StoreUnavailableError) else 0


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def count_sockets():
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            count += stat.S_ISSOCK(descriptor.stat().st_mode)
    return count


def work(name, store, cap, provider, progress, results):
    loopback.install_guard()
    sockets = count_sockets()
    worker = Worker(name, store, cap, provider, progress)
    worker.run()
    gc.collect()
    for thread in threading.enumerate()[1:]:
        thread.join(12)  # A thread that all stacks share ends by itself once it is idle.
    results.send(
        {
            "outcomes": worker.outcomes,
            "estimated": worker.estimated,
            "estimates": worker.estimates,
            "memory": worker.memory,
            "threads": [each.name for each in threading.enumerate() if each.name != "MainThread"],
            "sockets": count_sockets() - sockets,
        }
    )
