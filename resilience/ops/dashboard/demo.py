"""Fills a dashboard: real calls through the OpenAI SDK to a scripted provider, on a fast clock."""

import logging
import random
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from openai import APIError, DefaultHttpxClient

from resilience import (
    Breaker,
    Budget,
    Fallback,
    History,
    ResilienceError,
    Retry,
    Stack,
    Timeout,
    context,
)
from resilience.ops.dashboard.server import serve
from resilience.ops.output import say
from resilience.testing import FakeProvider, Reply, TestClock, ToolCall

DAYS = 14
_TENANTS = {"acme": 9, "globex": 5, "initech": 3, "umbrella": 2, "hooli": 1}
_PRIMARY, _FALLBACK = "gpt-4o", "gpt-4o-mini"


def show(port: int) -> None:
    with tempfile.TemporaryDirectory(prefix="resilience-demo-") as folder:
        say(f"Making {DAYS} days of calls to a scripted provider on this machine...")
        where = fill(folder)
        with Stack(**where) as stack:
            serve(stack, "127.0.0.1", port)


def fill(folder: str) -> dict[str, Any]:
    """Make the traffic, and give the options of a stack that sees it."""
    history = History(url=f"sqlite:///{folder}/history.db", prompts=True, replies=True)
    where = {"store": f"sqlite:///{folder}/store.db", "history": history, "namespace": "demo"}
    now = datetime.now(UTC)
    clock = TestClock(now - timedelta(days=DAYS))
    stack = Stack(
        Timeout(total=60),
        Fallback(_FALLBACK),
        Retry(attempts=2),
        Breaker(errors=5, cooldown=600),
        Budget(daily=2, monthly=20),
        Budget(weekly=1.25, per="tenant", enforcement="soft"),
        clock=clock,
        **where,  # type: ignore[arg-type]
    )
    # The provider is on loopback, which a proxy from the environment could not reach.
    direct = DefaultHttpxClient(trust_env=False)
    logging.disable(logging.WARNING)  # The outages are staged.
    try:
        with stack, FakeProvider(keep=1) as provider, provider.openai(http_client=direct) as sdk:
            traffic = _Traffic(stack, stack.wrap(sdk), clock, now - timedelta(days=4))
            provider.always(traffic.reply)
            traffic.go_on_until(now - timedelta(minutes=4))
            traffic.down = {_PRIMARY}
            for tenant in _TENANTS:
                with context(tenant=tenant), suppress(APIError, ResilienceError):
                    traffic.answer_a_ticket()
    finally:
        logging.disable(logging.NOTSET)
    return where


class _Traffic:
    def __init__(self, stack: Stack, client: Any, clock: TestClock, release: datetime) -> None:
        self._stack, self._client, self._clock, self._release = stack, client, clock, release
        self._random = random.Random(6)
        self.down: set[str] = set()

    def go_on_until(self, end: datetime) -> None:
        jobs = (self.answer_a_ticket, self._triage, self._research)
        while (left := end - self._clock.now()) > timedelta(minutes=45):
            days = left / timedelta(days=1)
            self.down = {_PRIMARY} if 5.3 < days < 5.6 else set()
            self.down |= {_FALLBACK} if 5.35 < days < 5.5 else set()
            [tenant] = self._random.choices([*_TENANTS], [*_TENANTS.values()])
            with context(tenant=tenant), suppress(APIError, ResilienceError):
                self._random.choices(jobs, (6, 4, 1))[0]()
            self._clock.advance(self._random.uniform(60, 2600) * (1 + days / DAYS))
        self._clock.set(max(end, self._clock.now()))

    def reply(self, request: Any) -> Reply:
        luck, sent = self._random.random(), len(str(request.body["messages"]))
        if request.model in self.down or luck < 0.04:
            self._clock.advance(self._random.uniform(0.2, 0.9))
            return Reply(status=429 if luck < 0.02 else 503)
        if luck > 0.985:
            return Reply(status=400)
        output = self._random.randint(request.body["max_tokens"] // 4, request.body["max_tokens"])
        self._clock.advance(0.3 + output / (180 if request.model == _FALLBACK else 110))
        wants_tool = "tools" in request.body
        return Reply(
            text="" if wants_tool else "Here is what I found.",
            tool_calls=[ToolCall("search", {"query": "refund policy"})] if wants_tool else [],
            input_tokens=sent // 4,
            output_tokens=output,
        )

    def answer_a_ticket(self) -> None:
        is_new = self._clock.now() > self._release
        with context(agent="support", version=2 if is_new else 1):
            for _ in self._ask(_PRIMARY, 200 if is_new else 330, 400, stream=True):
                pass

    def _triage(self) -> None:
        with context(agent="triage", version=1):
            self._ask(_FALLBACK, 60, 60, temperature=0)

    def _research(self) -> None:
        tools = [{"type": "function", "function": {"name": "search"}}]
        with context(agent="researcher", version=3), self._stack.run("research", max_cost=1):
            for _ in range(2):
                self._ask(_PRIMARY, 400, 200, tools=tools)
                with self._stack.span("tool", "search", query="refund policy"):
                    self._clock.advance(self._random.uniform(0.5, 2))
            with self._stack.run("write up"):
                self._ask(_PRIMARY, 900, 900)

    def _ask(self, model: str, sentences: int, cap: int, **options: Any) -> Any:
        messages = [{"role": "user", "content": "Help with this support ticket. " * sentences}]
        return self._client.chat.completions.create(
            model=model, messages=messages, max_tokens=cap, **options
        )
