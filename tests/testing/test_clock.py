import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from resilience.testing import TestClock

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


def test_moves_only_when_told(clock):
    assert clock.time() == NOON.timestamp()
    clock.advance(timedelta(hours=1))
    for _ in range(10):
        clock.advance(0.1)
    assert (clock.now(), clock.monotonic()) == (NOON + timedelta(seconds=3601), 3601)


def test_going_back_leaves_monotonic_time_alone(clock):
    clock.set(NOON + timedelta(seconds=5))
    clock.set(NOON - timedelta(days=1))
    assert (clock.now(), clock.monotonic()) == (NOON - timedelta(days=1), 5)


async def test_sleeps_are_noted_and_let_other_tasks_run(clock):
    other = asyncio.create_task(asyncio.to_thread(int))
    clock.sleep(2)
    while not other.done():
        await clock.asleep(3)
    assert clock.sleeps[:2] == [2, 3]
    assert clock.monotonic() == sum(clock.sleeps)


def test_threads_lose_no_time(clock):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(clock.sleep, [1] * 1000))
    assert clock.monotonic() == len(clock.sleeps) == 1000


def test_a_pickled_copy_has_the_same_time(clock):
    clock.advance(7)
    assert pickle.loads(pickle.dumps(clock)).time() == clock.time()


def test_bad_times_are_refused(clock):
    with pytest.raises(ValueError, match="use set"):
        clock.advance(-1)
    with pytest.raises(ValueError, match="no time zone"):
        TestClock(NOON.replace(tzinfo=None))
