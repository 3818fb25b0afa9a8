"""A destination's place in the store's log of notices, shared by all the workers that have it."""

from contextlib import suppress
from time import monotonic

from resilience.core.errors import StoreUnavailableError
from resilience.core.process import Worker, renew_after_fork
from resilience.core.records import new_id
from resilience.store.base import lua
from resilience.store.namespace import Namespace
from resilience.telemetry.alerts.destination import Destination, fingerprint

CLAIM = 5.0
"""Seconds until another worker takes over from one that died while posting."""
LONGEST_CLAIM = 60.0
"""Seconds past its timeout after which a worker that hangs is taken for dead."""

_SCRIPT = lua("resilience.telemetry.alerts", "cursor")


class Cursor:
    def __init__(self, namespace: Namespace, destination: Destination) -> None:
        self._namespace = namespace
        address = destination.address()
        # One URL may be listed twice with different events: it has one pace and two cursors.
        self.keys = (address, fingerprint(address, *destination.events))
        self._page = destination.DIGEST_SIZE if destination.digest else 10
        self._timeout = destination.timeout
        self._built = namespace.clock.time()
        self._start: int | None = None
        self.done = 0
        """The last notice that this worker dealt with. Every script tells the store again."""
        self._keeper = Worker("alerts-claim", self._renew)
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._me = new_id()
        self._claimed = self._renewing = False
        self._claimed_at = 0.0

    def take(self, has_own: bool, unrenewed: bool) -> tuple[float, list[tuple[int, str]]]:
        """Claim the next post: the seconds to wait for it, or else 0 and the waiting entries."""
        if self._start is None:
            # A new destination starts from when its stack was built, by the store's clock.
            skew = self._namespace.now() - self._namespace.clock.time()
            self._start = int((self._built + skew) * 1000) * 1000 - 1001
        claim = CLAIM + self._timeout if unrenewed else CLAIM
        wait, entries = self._run("take", claim, has_own)
        self._claimed_at = monotonic()
        self._claimed = not wait and bool(entries or has_own)
        if self._claimed and not self._renewing:
            self._renewing = True
            self._keeper.wake()
        return wait / 1000, [(int(entry.partition(" ")[0]), entry) for entry in entries]

    def release(self, pause: float) -> None:
        """Give up the claim. Nobody posts for `pause` seconds."""
        if self._claimed:
            self._claimed = False
            with suppress(StoreUnavailableError):
                self._run("release", pause)

    def close(self) -> None:
        self._keeper.stop(timeout=1)
        self._renewing = False

    def _renew(self) -> float | None:
        self._renewing = False
        if not self._claimed or monotonic() - self._claimed_at > self._timeout + LONGEST_CLAIM:
            return None
        self._renewing = True
        if self._namespace.outage is None:
            with suppress(StoreUnavailableError):
                self._run("renew", CLAIM)
        return CLAIM / 5

    def _run(self, action: str, seconds: float, has_own: bool = False) -> tuple[int, list[str]]:
        place = (self._start or 0, self.done, self._page, int(has_own))
        reply: tuple[int, list[str]] = self._namespace.execute(
            _SCRIPT, action, self._me, round(seconds * 1000), *self.keys, *place
        )
        return reply
