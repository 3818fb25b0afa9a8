"""How long a call that may leave no work behind waits for an observer."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

GRACE = 0.01
MOST = 1.0
SHARE = 0.05


class Leeway:
    """`GRACE` seconds for each call, and a reserve of `MOST`, refilled by a `SHARE` of all time.

    So a quick observer is always waited for, and a slow one cannot make every call slow.
    """

    def __init__(self, extra: float = 0.0) -> None:
        self._reserve = self._most = MOST + extra
        self._since = monotonic()

    @contextmanager
    def until(self, began: float) -> Iterator[float]:
        """Gives the deadline of a wait that the call began at that time."""
        now = monotonic()
        self._reserve = min(self._reserve + (now - self._since) * SHARE, self._most)
        self._since = now
        yield max(began + self._reserve, now) + GRACE
        self._reserve = max(self._reserve - max(monotonic() - now - GRACE, 0), 0)
