import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilience import (
    Breaker,
    BudgetExceededError,
    DeadlineExceededError,
    Stack,
    Usage,
    last_call,
    report_usage,
)
from resilience.testing import Reply
from tests.calls import DIME, DIMES, PATIENT, ask, dime, passes, passing_in_threads
from tests.processes import run_in_processes


@pytest.fixture
def stack(make_stack, provider):
    provider.always(dime(delay=0.01))
    return make_stack(Breaker(errors=1), **DIMES)


def test_a_scripts_threads_share_the_ceiling(stack, provider):
    client = provider.openai()
    with stack.run("job", max_cost=1) as run:
        assert passing_in_threads(30, ask, client) == 10
    assert run.spent == 1
    assert passing_in_threads(2, ask, stack.wrap(client)) == 2


async def test_tasks_inherit_it_but_other_threads_need_bind(stack, provider):
    client, blocking = provider.async_openai(), stack.wrap(provider.openai())
    async with stack.run("job", max_cost=0.3) as run:
        replies = await asyncio.gather(*(ask(client) for _ in range(9)), return_exceptions=True)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(passes, ask, blocking).result()
            assert not pool.submit(run.bind(passes), ask, blocking).result()
    assert sum(isinstance(each, BudgetExceededError) for each in replies) == 6
    assert await run.aspent() == 3 * DIME


def test_a_run_on_another_thread_captures_no_one_else(stack, provider):
    inside, done = threading.Event(), threading.Event()

    def job():
        with stack.run("job", max_cost=0):
            inside.set()
            done.wait()

    with ThreadPoolExecutor() as pool:
        pool.submit(job)
        inside.wait()
        assert passing_in_threads(2, ask, stack.wrap(provider.openai())) == 2
        done.set()


def test_nested_runs_each_keep_their_ceiling(stack, provider):
    client = provider.openai()
    with stack.run("outer", max_cost=0.3) as outer:
        for expected in (2, 1):
            with stack.run("inner", max_cost=0.2) as inner:
                assert sum(passes(ask, client) for _ in range(3)) == expected
                record = last_call()
    assert (record.parent_id, record.root_id, record.depth) == (inner.id, outer.id, 2)


def test_workers_share_a_ceiling_by_its_id(store, stack, provider):
    def work(_):
        with Stack(store=store, **DIMES, **PATIENT).run("batch", max_cost=1, id="night 7"):
            return passing_in_threads(6, ask, provider.openai())

    assert sum(run_in_processes(work, 3)) == 10
    with stack.run("batch", id="night 7"), pytest.raises(BudgetExceededError, match="run's budget"):
        ask(provider.openai())


def test_its_deadline_ends_calls_and_spares_the_breaker(stack, provider):
    client = provider.openai()
    ask(stack.wrap(client))
    provider.always(Reply(hang=True))
    with stack.run("job", timeout=0.3):
        for _ in range(2):
            with pytest.raises(DeadlineExceededError):
                ask(client)
    assert provider.count() == 2
    assert [each.state for each in stack.breakers.status()] == ["closed"]


def test_reported_usage_counts(stack):
    with stack.run("job") as run:
        report_usage(Usage(2000), model="a")
    assert run.spent == 2 * DIME
