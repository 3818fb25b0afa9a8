"""Runs the soak, prints its figures, and fails if a check does. Linux only."""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from decimal import Decimal

from resilience.testing import FakeProvider
from tests import loopback
from tests.servers import RedisServer
from tests.soak.billing import COST, TOKENS, Billing
from tests.soak.progress import Progress
from tests.soak.worker import LEASE, TASKS, THREADS, build_stack, work

PROCESSES, MORTAL = 8, 3
"""Only the first three are ever killed, so that the others live long enough to show a leak."""
CAP_SHARE = Decimal("0.93")
MOST_GROWTH_MB = 10
FAULTS = ("kill a worker", "freeze Redis", "provider outage", "kill a worker", "restart Redis")


class Soak:
    def __init__(self, calls, seed, redis, provider):
        self.redis, self.provider, self.calls = redis, provider, calls
        self.cap = calls * COST * CAP_SHARE
        self.billing, self.chance, self.faults = Billing(seed), random.Random(seed), Counter()
        provider.always(self.billing)
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["tests.soak.worker"])
        self.counts = self.context.RawArray("q", PROCESSES)
        self.stopping = self.context.RawValue("b")
        self.names = (f"w{number}" for number in itertools.count())
        self.workers = [self.start_worker(slot) for slot in range(PROCESSES)]

    def start_worker(self, slot):
        name, (receiver, sender) = next(self.names), self.context.Pipe(duplex=False)
        progress = Progress(self.counts, slot, self.calls, self.stopping)
        args = (name, self.redis.url, self.cap, self.provider, progress, sender)
        process = self.context.Process(target=work, args=args, daemon=True)
        process.start()
        sender.close()
        return name, process, receiver

    def inflict(self, fault):
        self.faults[fault] += 1
        print(f"{sum(self.counts):>9,} calls: {fault}", flush=True)
        if fault == "kill a worker":
            slot = self.chance.randrange(MORTAL)
            self.workers[slot][1].kill()
            self.workers[slot] = self.start_worker(slot)
        elif fault == "freeze Redis":
            self.redis.freeze()
            time.sleep(self.chance.choice([0.4, 1.5, LEASE + 1]))
            self.redis.thaw()
        elif fault == "provider outage":
            self.billing.main_is_down = True
            time.sleep(2)
            self.billing.main_is_down = False
        else:
            self.redis.kill()
            if fault == "restart Redis empty":
                for path in self.redis.folder.glob("appendonlydir/*"):
                    path.unlink()
            time.sleep(1)
            self.redis.start()

    def run(self, deadline):
        """Gives the reports of the workers that lived to the end."""
        # The empty restart comes first: what only a dead worker knew, no one can restore.
        faults = ["restart Redis empty", *FAULTS * 4]
        for index, fault in enumerate(faults, 1):
            while sum(self.counts) < self.calls * index / (len(faults) + 1):
                if time.monotonic() > deadline or not all(p.is_alive() for _, p, _ in self.workers):
                    return self.collect()
                time.sleep(0.05)
            self.inflict(fault)
        while sum(self.counts) < self.calls and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.collect()

    def collect(self):
        self.stopping.value = True
        reports = {name: pipe.recv() for name, _, pipe in self.workers if pipe.poll(90)}
        for _, process, _ in self.workers:
            process.join(30)
        return reports


def growth(samples):
    """From the second quarter of a worker's life to its last."""
    quarter = max(len(samples) // 4, 1)
    return statistics.median(samples[-quarter:]) - statistics.median(samples[quarter : 2 * quarter])


def judge(soak, reports):
    """Gives each check's name, its figures, and whether it passed."""
    time.sleep(LEASE)
    with build_stack(soak.redis.url, soak.cap, history=False) as stack:
        entries = [each for each in stack.budgets.status() if each.period == "total"]
        slots = sum(each.used for each in stack.limits.status() if each.name == "concurrent")
    (ledger,) = (each for each in entries if not each.scope)
    ledgers = {each.scope["worker"]: each for each in entries if each.scope}
    whole, broken = soak.billing.whole, soak.billing.broken
    bill = soak.provider.billed_usage().output_tokens // TOKENS["output_tokens"] * COST
    made, outcomes = (
        sum(soak.counts),
        sum((each["outcomes"] for each in reports.values()), Counter()),
    )

    yield "calls", f"{made:,}", made >= soak.calls and len(reports) == PROCESSES
    yield "outcomes, in workers that lived", dict(outcomes), outcomes["BudgetExceededError"] > 0
    yield "bill within the cap", f"${bill} of ${soak.cap}", bill <= soak.cap
    covered = ledger.spent + ledger.unconfirmed
    yield (
        "ledger covers the bill",
        f"${ledger.spent} + ${ledger.unconfirmed} unconfirmed",
        covered >= bill,
    )
    spent = Counter({name: each.spent for name, each in ledgers.items()})
    off = sum(abs(spent[n] - r["estimated"] - whole[n] * COST) for n, r in reports.items())
    exact, estimates = sum(whole[n] for n in reports), sum(r["estimates"] for r in reports.values())
    figures = f"off by ${off} over {exact:,} exact attempts; {estimates:,} estimated"
    yield "ledger equals the bill, in workers that lived", figures, off == 0
    # A killed worker has an estimate for each attempt that it had not settled.
    killed = {name: each for name, each in ledgers.items() if name not in reports}
    short = [
        n for n, e in killed.items() if e.spent + e.unconfirmed < (whole[n] + broken[n]) * COST
    ]
    yield (
        "ledger covers the bill, in killed workers",
        f"{len(killed) - len(short)} of {len(killed)}",
        not short,
    )
    # A settlement that is in flight when Redis loses its data may count twice in a shared ledger.
    twice = ledger.spent - sum(each.spent for each in ledgers.values())
    yield "counted twice", f"${twice:f}", 0 <= twice <= PROCESSES * (THREADS + TASKS) * COST

    with soak.redis.client() as client:
        connections = len(client.client_list()) - 1
    left = {
        "holds": sum(each.held > 0 for each in entries),
        "slots": slots,
        "threads": [name for each in reports.values() for name in each["threads"]] or 0,
        "sockets": sum(each["sockets"] for each in reports.values()) + connections,
        "responses": soak.provider.open_responses,
    }
    yield "left behind", left, not any(left.values())
    grown = max(growth(reports[name]["memory"]) for name, _, _ in soak.workers[MORTAL:])
    yield "memory growth, worst worker", f"{grown:.1f} MB", grown < MOST_GROWTH_MB


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--minutes", type=float, default=30, help="fail if it takes longer")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    loopback.clean_environment()
    loopback.install_guard()
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="soak-") as os.environ["XDG_STATE_HOME"],
        RedisServer("--appendonly", "yes", "--appendfsync", "no") as redis,
        FakeProvider(keep=0) as provider,
    ):
        soak = Soak(options.calls, options.seed, redis, provider)
        checks = list(judge(soak, soak.run(began + options.minutes * 60)))
    print(f"\n{time.monotonic() - began:.0f} s; faults: {dict(soak.faults)}")
    for name, figures, passed in checks:
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {figures}")
    return not all(passed for _, _, passed in checks)


if __name__ == "__main__":
    sys.exit(main())
