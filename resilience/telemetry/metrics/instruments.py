"""The counters and histograms, and the plain numbers in which their changes gather."""

import os
import threading
from bisect import bisect_left, bisect_right

from prometheus_client import Counter, Histogram, values

lock = threading.RLock()
"""Guards the tallies, and prometheus-client's own locks: a fork must inherit none of them held."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_MILLISECONDS = [bound * 1000.0 for bound in SECONDS]

ALL: list[Counter | Histogram] = []


def shared_folder() -> str | None:
    """Where the workers keep their counts, if prometheus-client is in its multiprocess mode."""
    in_use = values.ValueClass is not values.MutexValue
    return os.environ.get("PROMETHEUS_MULTIPROC_DIR") if in_use else None


def _counter(name: str, description: str, *labels: str) -> Counter:
    counter = Counter(f"resilience_{name}", description, ("namespace", *labels), registry=None)
    ALL.append(counter)
    return counter


def _histogram(name: str, description: str, *labels: str) -> Histogram:
    name, labels = f"resilience_{name}_seconds", ("namespace", *labels)
    histogram = Histogram(name, description, labels, registry=None, buckets=SECONDS)
    ALL.append(histogram)
    return histogram


_SERVED = ("model", "provider")

CALLS = _counter("calls", "Calls, by the model asked for.", "model", "status")
CALL_DURATION = _histogram("call_duration", "Whole calls, retries and waits included.", "model")
FIRST_TOKEN = _histogram("time_to_first_token", "Until a stream's first content.", "model")
ATTEMPTS = _counter("attempts", "Requests sent to a provider.", *_SERVED, "outcome")
ATTEMPT_DURATION = _histogram("attempt_duration", "Requests sent to a provider.", *_SERVED)
RETRIES = _counter("retries", "Requests that repeated a failed one.", "model")
FALLBACKS = _counter("fallbacks", "Calls that a fallback answered.", "model", "to_model", "reason")
REFUSALS = _counter("refusals", "Attempts stopped before sending.", "model", "reason")
RATE_LIMIT_WAIT = _histogram("rate_limit_wait", "Waits of attempts that queued.", "model")
TOKENS = _counter("tokens", "Tokens, cached and reasoning ones included.", *_SERVED, "type")
CACHED_TOKENS = _counter("cached_tokens", "Input tokens read from a provider's cache.", *_SERVED)
COST = _counter("cost_usd", "Cost, by the model of each attempt.", *_SERVED)
UNKNOWN_COST = _counter("unknown_cost_calls", "Calls with an attempt that has no price.", "model")
CACHE_HITS = _counter("cache_hits", "Calls that the cache answered.", "model")
DEGRADED = _counter("degraded_calls", "Calls admitted while the store was away.")
NOTICES = _counter("notices", "Changes of state of breakers, budgets and the store.", "kind")
DROPPED = _counter("dropped_events", "Events lost to a full queue.", "queue")
SINK_ERRORS = _counter("sink_errors", "Times that a sink raised.")


class Timings(list[float]):
    """Milliseconds, waiting to go into one series of a histogram."""

    def __init__(self, histogram: Histogram, *labels: str) -> None:
        self._histogram, self._labels = histogram, labels
        self._series: Histogram | None = None

    def publish(self) -> None:
        if not self:
            return
        # prometheus-client has no public way to observe many values at once, and one at a time
        # would cost more than all the rest of a call's metrics.
        series = self._series = self._series or self._histogram.labels(*self._labels)
        self.sort()
        below = 0
        while below < len(self):
            bucket = bisect_left(_MILLISECONDS, self[below])
            last = bucket == len(_MILLISECONDS)
            above = len(self) if last else bisect_right(self, _MILLISECONDS[bucket], below)
            series._buckets[bucket].inc(above - below)
            below = above
        series._sum.inc(sum(self[bisect_left(self, 0) :]) / 1000)  # A clock may step back.
        self.clear()
