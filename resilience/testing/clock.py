"""A clock that stands still until a test moves it."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

from resilience.core.clock import Clock

_START = datetime(2027, 1, 2, 12, tzinfo=UTC)
# Shared by all clocks, so that an instance holds nothing that cannot be pickled.
_moving = threading.Lock()


class TestClock(Clock):
    """Frozen time. A sleep returns at once, moves the clock and is noted in `sleeps`."""

    __test__ = False
    virtual = True

    def __init__(self, start: datetime = _START) -> None:
        self.sleeps: list[float] = []
        self._start = _timestamp(start)
        # Whole nanoseconds, so that ten steps of 0.1 s make exactly one second.
        self._elapsed_ns = 0

    def time(self) -> float:
        return self._start + self._elapsed_ns / 1e9

    def monotonic(self) -> float:
        return self._elapsed_ns / 1e9

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.time(), UTC)

    def advance(self, duration: float | timedelta) -> None:
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not seconds >= 0:
            raise ValueError(f"Cannot advance by {duration!r}. To go back in time, use set().")
        # A positive step always moves the clock, or a wait for a tiny remainder would never end.
        step = max(round(seconds * 1e9), 1) if seconds else 0
        with _moving:
            self._elapsed_ns += step

    def set(self, instant: datetime) -> None:
        """Go to `instant`. Going back moves only the wall clock, as on a real machine."""
        target = _timestamp(instant)
        with _moving:
            self._elapsed_ns += max(0, round((target - self.time()) * 1e9))
            self._start = target - self._elapsed_ns / 1e9

    def sleep(self, seconds: float) -> None:
        self.sleeps.append(seconds)
        self.advance(max(seconds, 0))

    async def asleep(self, seconds: float) -> None:
        self.sleep(seconds)
        await asyncio.sleep(0)

    def __repr__(self) -> str:
        return f"TestClock({self.now().isoformat()})"


def _timestamp(instant: datetime) -> float:
    if instant.tzinfo is None:
        raise ValueError(f"{instant!r} has no time zone. Add one, such as tzinfo=datetime.UTC.")
    return instant.timestamp()
