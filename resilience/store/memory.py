"""What a worker last saw in the store, to put back if the store comes back empty or stale."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from time import monotonic
from typing import TypeVar

from budgets.labels import unescape
from budgets.ledger import LEDGER_LUA
from budgets.periods import bounds
from resilience.store.base import Argument, lua
from resilience.store.namespace import Namespace

T = TypeVar("T")

MAX_LEDGERS = 250_000
MAX_RUNS = 10_000

RESTORE = LEDGER_LUA + lua("resilience.store", "restore")
_TABLES = ("limits", "opened")
_PAGE = 200
_FOLLOWED = 32
_PRUNE_EVERY = 600.0


class Memory:
    def __init__(self, namespace: Namespace) -> None:
        self.reports: deque[tuple[int, Sequence[str]]] = deque()
        """Each script's number, then the key and the stored text of each ledger that it read."""
        self.hand_set: dict[str, dict[str, str]] = {}
        self._namespace = namespace
        self._lock = threading.RLock()
        self._ledgers: OrderedDict[str, tuple[int, str]] = OrderedDict()
        self._runs: OrderedDict[str, tuple[int, str]] = OrderedDict()
        self._latest_change = ""
        self._steered = 0
        self._rested_at = -inf
        self._pruned_at = monotonic()

    def take_reports(self) -> None:
        with self._lock, suppress(IndexError):
            while self.reports:
                number, report = self.reports.popleft()
                for key, text in zip(report[::2], report[1::2], strict=True):
                    table = self._runs if "}:b:usd:run:" in key else self._ledgers
                    if number >= table.get(key, (0,))[0]:
                        table[key] = number, text
                        table.move_to_end(key)
            for table, most in (self._ledgers, MAX_LEDGERS), (self._runs, MAX_RUNS):
                while len(table) > most:
                    table.popitem(last=False)

    def catch_up(self) -> None:
        """Learn what others have changed, so that a restoration does not undo it."""
        began = monotonic()
        if began - self._pruned_at > _PRUNE_EVERY:
            self._prune()
        if began < self._rested_at:
            return
        namespace = self._namespace
        latest, steered = namespace.execute(RESTORE, "look")
        if latest != self._latest_change and latest:
            for page in _pages(self._entries()):
                self._take_news(page)
        else:  # Others may have spent on our latest ledgers, and be gone when the store forgets.
            with self._lock:
                recent = list(islice(reversed(self._ledgers.items()), _FOLLOWED))
            if recent:
                self._take_news(recent[::-1])
        if steered > self._steered:
            tables = {name: namespace.hand_set(name) for name in _TABLES}
            if namespace.execute(RESTORE, "look")[1] >= steered:
                self.hand_set, self._steered = tables, steered
        self._latest_change = latest
        # However often operators change things, this takes a twentieth of the time at most.
        self._rested_at = max(self._rested_at, began - 5) + 20 * (monotonic() - began)

    def restore(self) -> int:
        """Raise the ledgers to what we saw, and set again what was set. Gives how many rose."""
        namespace, raised = self._namespace, 0
        for page in _pages(self._entries()):
            args: list[Argument] = []
            for key, (_, text) in page:
                args += key, _stored(text), *_period(key)
            raised += namespace.execute(RESTORE, "raise", *args)
        self.set_again(namespace)
        return raised

    def set_again(self, namespace: Namespace) -> None:
        """Set what was set by hand."""
        rows = [(name, *row) for name, table in self.hand_set.items() for row in table.items()]
        for entries in _pages(rows) if rows else [[]]:
            texts = (text for entry in entries for text in entry)
            namespace.execute(RESTORE, "set", self._steered, *texts)

    def _entries(self) -> list[tuple[str, tuple[int, str]]]:
        self.take_reports()
        with self._lock:
            return [*reversed(self._ledgers.items()), *self._runs.items()]

    def _take_news(self, page: Sequence[tuple[str, tuple[int, str]]]) -> None:
        args: list[Argument] = []
        for key, (_, text) in page:
            args += key, _stored(text)
        news = self._namespace.execute(RESTORE, "news", *args)
        for (key, (number, _)), text in zip(page, news, strict=True):
            if text:
                self.reports.append((number, (key, text)))
        self.take_reports()

    def _prune(self) -> None:
        self._pruned_at, now = monotonic(), self._namespace.now()
        ended = [key for key, _ in self._entries() if 0 < _period(key)[1] < now]
        with self._lock:
            for key in ended:
                self._ledgers.pop(key, None)


def _stored(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _period(key: str) -> tuple[int, int]:
    """A ledger's start and end, as its line has them."""
    _, _, period, zone, *rest = key.partition("}:")[2].split(":")
    if period in ("run", "total"):
        return int(period == "run"), 0
    start = int(rest[-2])
    return start, int(bounds(period, unescape(zone), start)[1])


def _pages(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[first : first + _PAGE] for first in range(0, len(items), _PAGE))
