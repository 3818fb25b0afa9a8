"""What happens in the demo. Every figure that it prints is read from records, store or provider."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

from openai import DefaultHttpxClient

from budgets.money import show
from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    CallRecord,
    Fallback,
    Retry,
    Stack,
    Timeout,
    context,
    last_call,
)
from resilience.ops.demo.screen import Screen
from resilience.ops.views import budget_table
from resilience.testing import FakeProvider, Reply

NAMESPACE = "demo"

_PRIMARY, _FALLBACK = "gpt-4o", "gpt-4o-mini"
_COOLDOWN = 3
_WORKERS = 8
_PROMPT = [{"role": "user", "content": "Summarise this support ticket. " * 40}]
_USAGE: dict[str, Any] = {"input_tokens": 280, "output_tokens": 450}

_CODE = f"""\
stack = Stack(
    Timeout(total=10),
    Fallback("{_FALLBACK}"),
    Retry(attempts=3, base=0.1),
    Breaker(errors=5, cooldown={_COOLDOWN}),
    Budget(daily=0.25, per="tenant"),
)
client = stack.wrap(OpenAI())"""


def tell(store: str = "memory://", history: Any = False) -> None:
    """Make the demo's traffic on this store and history, and print what comes of it."""
    stack = Stack(
        Timeout(total=10),
        Fallback(_FALLBACK),
        Retry(attempts=3, base=0.1),
        Breaker(errors=5, cooldown=_COOLDOWN),
        Budget(daily=0.25, per="tenant"),
        store=store,
        history=history,
        namespace=NAMESPACE,
    )
    # The provider is on loopback, which a proxy from the environment could not reach.
    direct = DefaultHttpxClient(trust_env=False)
    with stack, FakeProvider() as provider, provider.openai(http_client=direct) as sdk:
        story = _Story(stack, provider, stack.wrap(sdk))
        story.screen.title("The real OpenAI SDK, and a scripted provider on this machine", _CODE)
        story.normal_day()
        story.outage()
        story.recovery()
        story.runaway()
        story.screen.heading("5. What Prometheus would scrape")
        story.screen.metrics(NAMESPACE)


class _Story:
    def __init__(self, stack: Stack, provider: FakeProvider, client: Any) -> None:
        self.stack, self.provider, self.client = stack, provider, client
        self.screen = Screen()

    def normal_day(self) -> None:
        self.screen.heading("1. A normal call")
        self.provider.always(Reply(delay=0.05, **_USAGE))
        self.screen.attempts([self._call("acme")])

    def outage(self) -> None:
        self.screen.heading(
            f"2. {_PRIMARY} goes down: retries, the breaker opens, the fallback answers"
        )
        self.provider.always(_PRIMARY, Reply(status=503))
        before = self.provider.count(_PRIMARY)
        records = [self._call("acme") for _ in range(3)]
        self.screen.attempts(records)
        answered = sum(record.status == "success" for record in records)
        self.screen.result(
            f"{answered} of {len(records)} calls were answered. {_PRIMARY} got "
            f"{self.provider.count(_PRIMARY) - before} requests. Its breaker is {self._state()}."
        )

    def recovery(self) -> None:
        self.screen.heading(f"3. {_PRIMARY} is back: {_WORKERS} calls at once, and one probe")
        self.screen.line(f"Waiting out the {_COOLDOWN} s cooldown...")
        while self._state() == "open":
            time.sleep(0.05)
        # The probe's reply waits until the others are done, however slow this machine is.
        others_done = threading.Event()
        self.provider.always(_PRIMARY, Reply(wait_for=others_done, **_USAGE))
        before, records = self.provider.count(_PRIMARY), []

        def call(_: int) -> None:
            records.append(self._call("acme"))
            if len(records) == _WORKERS - 1:
                others_done.set()

        with ThreadPoolExecutor(_WORKERS) as pool:
            list(pool.map(call, range(_WORKERS)))
        probes = [record for record in records if not record.used_fallback]
        self.screen.attempts([*probes, records[0]], f"and {_WORKERS - 2} more calls like the last")
        self.screen.result(
            f"{_PRIMARY} got {self.provider.count(_PRIMARY) - before} request, the probe. "
            f"Its breaker is {self._state()}."
        )

    def runaway(self) -> None:
        self.screen.heading(f"4. A runaway loop: {_WORKERS} parallel workers meet a hard budget")
        self.provider.reset()
        self.provider.always(Reply(delay=0.05, **_USAGE))
        answered: list[str | None] = []

        def loop(_: int) -> BudgetExceededError:
            while True:
                try:
                    answered.append(self._call("globex").chosen_model)
                except BudgetExceededError as refusal:
                    return refusal

        with ThreadPoolExecutor(_WORKERS) as pool:
            refusals = list(pool.map(loop, range(_WORKERS)))
        counts = Counter(answered)
        self.screen.line(
            f"{_PRIMARY} answered {counts[_PRIMARY]} calls. When it no longer fitted, the cheaper "
            f"{_FALLBACK} answered {counts[_FALLBACK]}. Then each worker was stopped:"
        )
        self.screen.quote(f"BudgetExceededError: {refusals[-1]}")
        self.screen.block(budget_table(self.stack.budgets.status()))
        limit = self.stack.budgets.status(tenant="globex")[0].limit or Decimal()
        self.screen.result(
            f"The provider's own count comes to {show(self._bill())} for globex, "
            f"whose limit is {show(limit)}."
        )

    def _call(self, tenant: str) -> CallRecord:
        with context(tenant=tenant):
            self.client.chat.completions.create(model=_PRIMARY, messages=_PROMPT, max_tokens=500)
        record = last_call()
        assert record is not None
        return record

    def _state(self) -> str:
        return self.stack.breakers.status(_PRIMARY)[0].state

    def _bill(self) -> Decimal:
        """The tokens that the provider counted, at the catalogue's prices."""
        total = Decimal()
        for model in (_PRIMARY, _FALLBACK):
            usage, listed = (
                self.provider.billed_usage(model),
                self.stack._setup.prices.describe(model),
            )
            assert listed is not None
            rates = listed.rates["standard"]
            total += usage.input_tokens * rates["input"] + usage.output_tokens * rates["output"]
        return total / 10**6
