"""Time, behind an object that a test can replace."""

import asyncio
import time


class Clock:
    """The real clock."""

    virtual = False
    """True for a clock whose time the store's scripts must use in place of their own."""

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
