"""Random histories of two workers, on each store, against a plain model of the money."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    CircuitOpenError,
    Price,
    Stack,
    StoreUnavailableError,
    Usage,
    report_usage,
)
from resilience.core.port import BLOCKING, drive
from resilience.testing import TestClock
from tests.calls import figures

LIMIT, HOLD, GUESS = Decimal("0.45"), Decimal("0.1"), Decimal("0.040000001")
HOUR, LEASE = 3600, 2 * 3600
WORKERS = st.sampled_from([0, 1])


class Outage(Exception):
    status_code = 503


@dataclass
class Ledger:
    spent: Decimal = Decimal(0)
    held: Decimal = Decimal(0)
    unconfirmed: Decimal = Decimal(0)


@dataclass(eq=False)
class Lease:
    worker: int
    ledger: Ledger
    outcome: asyncio.Future
    task: asyncio.Task
    probe: bool
    ended: bool = False
    guess: Decimal = Decimal(0)
    rest: Decimal = Decimal(0)


class Worker:
    """A stack whose link to the store can lose a reply, and remembers what it sent."""

    def __init__(self, **options):
        self.records, self.sent, self.loses_reply, self.asleep_since = [], [], False, None
        self.stack = Stack(
            Breaker(errors=1, cooldown=30),
            Budget(hourly=LIMIT),
            prices={"m": Price(input=100, output=100)},
            estimate=Usage(input_tokens=400, output_tokens=600),
            sinks=[self.records.append],
            history=False,
            background=False,
            lease=LEASE,
            store_timeout=10,
            **options,
        )
        store = self.stack._setup.namespace.store
        self.send, store.run = store.run, self._run

        @self.stack(model="m")
        async def call(admitted, outcome):
            admitted.set_result(None)
            report_usage(Usage(input_tokens=400, output_tokens=await outcome))

        self.call = call

    async def _run(self, port, script, key, args):
        reply = await self.send(port, script, key, args)
        if port.is_async:
            self.sent.append((script, key, args))
            if self.loses_reply:
                self.loses_reply = False
                raise StoreUnavailableError("lost", worth_repeating=True)
        return reply


class Fleet(RuleBasedStateMachine):
    def __init__(self, store, namespace, wipe):
        super().__init__()
        self.clock, self.loop, self.wipe = TestClock(), asyncio.new_event_loop(), wipe
        options = {"store": store, "namespace": namespace, "clock": self.clock}
        self.workers = [Worker(**options) for _ in range(2)]
        self.operator = Stack(Budget(hourly=LIMIT), history=False, **options)
        self.ledgers, self.leases, self.any_ended = defaultdict(Ledger), [], False
        self.unseen = False
        """The ledger's total was in a reply that was lost, so no worker could restore it."""

    @property
    def ledger(self):
        return self.ledgers[self.clock.time() // HOUR]

    def wake(self, index):
        worker = self.workers[index]
        worker.asleep_since = None
        worker.stack.budgets.status()
        for lease in self.leases:
            if lease.worker == index and lease.ended:
                lease.ended = False
                lease.ledger.spent -= lease.guess
                lease.ledger.unconfirmed -= lease.rest
                lease.ledger.held += HOLD
        return worker

    @rule(index=WORKERS, loses_reply=st.booleans())
    def admit(self, index, loses_reply):
        worker, ledger = self.wake(index), self.ledger
        closed = all(each.state == "closed" for each in self.operator.breakers.status())
        fits = ledger.spent + ledger.held + ledger.unconfirmed + HOLD <= LIMIT
        worker.loses_reply, self.unseen = loses_reply, False
        admitted, outcome = self.loop.create_future(), self.loop.create_future()
        task = self.loop.create_task(worker.call(admitted, outcome))
        self.loop.run_until_complete(asyncio.wait([task, admitted], return_when="FIRST_COMPLETED"))
        if admitted.done():
            assert fits
            assert closed or not any(lease.probe for lease in self.leases), "a second probe"
            ledger.held += HOLD
            self.leases.append(Lease(index, ledger, outcome, task, probe=not closed))
        elif isinstance(task.exception(), CircuitOpenError):
            assert not closed
        else:
            assert isinstance(task.exception(), BudgetExceededError)
            assert not fits

    @precondition(lambda self: self.leases)
    @rule(
        choice=st.integers(0, 9),
        how=st.sampled_from(["fail", 0, 600, "cancel"]),
        loses_reply=st.booleans(),
    )
    def settle(self, choice, how, loses_reply):
        lease = self.leases[choice % len(self.leases)]
        worker, ledger = self.wake(lease.worker), lease.ledger
        self.leases.remove(lease)
        worker.loses_reply, self.unseen = loses_reply, self.unseen or loses_reply
        if how == "cancel":
            lease.task.cancel()
        elif how == "fail":
            lease.outcome.set_exception(Outage())
        else:
            lease.outcome.set_result(how)
        with contextlib.suppress(Outage, asyncio.CancelledError):
            self.loop.run_until_complete(lease.task)
        worker.stack.flush()
        ledger.held -= HOLD
        if how == "cancel":
            cost = worker.records[-1].total_cost
            assert 0 < cost <= HOLD
            ledger.spent += cost
            ledger.unconfirmed += HOLD - cost
        elif how != "fail":
            ledger.spent += Decimal(400 + how) / 10_000

    @rule(index=WORKERS, choice=st.integers(1, 9))
    def replay(self, index, choice):
        worker = self.wake(index)
        if worker.sent:
            script, key, (_, *args) = worker.sent[-choice % len(worker.sent)]
            drive(worker.send(BLOCKING, script, key, (round(self.clock.time() * 1000), *args)))

    @rule(index=WORKERS)
    def fall_silent(self, index):
        worker = self.wake(index)
        worker.stack.close()
        worker.asleep_since = self.clock.time()

    @rule(steps=st.sampled_from([[31], [HOUR], [HOUR - 60, 60], [HOUR, HOUR - 60, 60]]))
    def pass_time(self, steps):
        for seconds in steps:
            self.clock.advance(seconds)
            for index, worker in enumerate(self.workers):
                if worker.asleep_since is None:
                    self.wake(index)
                elif self.clock.time() - worker.asleep_since >= LEASE:
                    self.expire(index)
            self.operator.budgets.status()

    def expire(self, index):
        for lease in self.leases:
            if lease.worker == index and not lease.ended:
                lease.ended = self.any_ended = True
                lease.probe, lease.guess, lease.rest = False, GUESS, HOLD - GUESS
                lease.ledger.held -= HOLD
                lease.ledger.spent += lease.guess
                lease.ledger.unconfirmed += lease.rest

    @rule(unconfirmed_only=st.booleans())
    def reset(self, unconfirmed_only):
        self.operator.budgets.reset(unconfirmed_only=unconfirmed_only)
        self.ledger.unconfirmed = Decimal(0)
        if not unconfirmed_only:
            self.ledger.spent = Decimal(0)
        for lease in self.leases:
            if lease.ledger is self.ledger:
                lease.rest = Decimal(0)
                lease.guess = lease.guess if unconfirmed_only else Decimal(0)

    @precondition(lambda self: self.wipe and not (self.any_ended or self.unseen))
    @rule()
    def lose_everything(self):
        self.wipe()
        for index in range(len(self.workers)):
            self.wake(index).sent.clear()
        for lease in self.leases:
            lease.probe = False

    @invariant()
    def the_store_agrees_and_is_within_its_limit(self):
        ledger = self.ledger
        seen = figures(self.operator)
        assert seen == (ledger.spent, ledger.held, ledger.unconfirmed)
        assert sum(seen[:2]) <= LIMIT

    def teardown(self):
        for lease in self.leases:
            lease.task.cancel()
            self.loop.run_until_complete(asyncio.wait([lease.task]))
        self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()
        for stack in self.operator, *(worker.stack for worker in self.workers):
            stack.close()


def test_random_histories(store, redis_server, monkeypatch):
    monkeypatch.setattr("resilience.gates.admission.HOLD_PATIENCE", 0)
    numbers = itertools.count()
    wipe = redis_server.client().flushall if store.startswith("redis") else None
    run_state_machine_as_test(
        lambda: Fleet(store, f"fleet{next(numbers)}", wipe),
        settings=settings(max_examples=25, stateful_step_count=40),
    )
