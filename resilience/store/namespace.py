"""One namespace of a store, and whether the store is answering."""

import getpass
import json
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from budgets.labels import escape
from resilience.core.clock import Clock
from resilience.core.errors import StoreUnavailableError
from resilience.core.events import Notice
from resilience.core.port import BLOCKING, Port, drive
from resilience.core.process import renew_after_fork
from resilience.store.base import FORMAT_VERSION, Argument, Script, Store, lua, script

FAILURES_BEFORE_SKIPPING = 3
_SKIP_FOR = 2.0
"""A call tries the store itself if no probe has for this long, as in a process that was frozen."""


class Namespace:
    """Runs scripts with the namespace's key prefix and the clock's time."""

    def __init__(
        self, store: Store, name: str, clock: Clock, notify: Callable[[Notice], None]
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 128:
            raise ValueError(f"namespace must be text of 1 to 128 characters, not {name!r:.80}.")
        self.store = store
        self.name = name
        self.clock = clock
        self.notify = notify
        self.place = f"{store.name} {name}"
        """Equal for namespaces that hold the same ledgers."""
        self.on_trouble: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        self._prefix = f"resilience:{FORMAT_VERSION}:{{{escape(name)}}}:"
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.trouble: str | None = None
        """Why a request failed, until all that is owed has been delivered."""
        self.outage: str | None = None
        """The same, once several have failed in a row. Only the background worker then tries."""
        self._failures = 0
        self._failed_at = 0.0
        self._lock = threading.RLock()

    def is_skipped(self, strict: bool) -> bool:
        """Those who can do without the store do so after one failure, so as not to wait twice."""
        failing = self.outage is not None or (self._failures > 0 and not strict)
        return failing and monotonic() - self._failed_at < _SKIP_FOR + self.store.timeout

    async def run(self, port: Port, script: Script, args: Sequence[Argument]) -> Any:
        now = round(self.clock.time() * 1000) if self.clock.virtual else ""
        try:
            reply = await self.store.run(port, script, self._prefix, (now, *args))
        except StoreUnavailableError as error:
            if not (error.worth_repeating or hasattr(error, "interrupted")):
                self.failed(error)
            raise
        self._failures = 0
        return reply

    def failed(self, error: StoreUnavailableError) -> None:
        with self._lock:
            first, self.trouble = self.trouble is None, str(error)
            self._failures += 1
            self._failed_at = monotonic()
            if self._failures >= FAILURES_BEFORE_SKIPPING and self.outage is None:
                self.outage = self.trouble
                self.tell("store_lost", reason=self.outage)
        if first:
            self.on_trouble()

    def recovered(self) -> None:
        with self._lock:
            outage, self.outage, self.trouble, self._failures = self.outage, None, None, 0
            if outage is not None:
                self.tell("store_back")

    def tell(self, kind: str, **details: Any) -> None:
        details["store"] = self.store.name
        self.notify(Notice(kind, self.clock.time(), self.name, details=details))

    def execute(self, source: str, *args: Argument) -> Any:
        """Run Lua that is safe to repeat, blocking. Its own arguments start at ARGV[2]."""
        try:
            return drive(self.run(BLOCKING, script(source), args))
        except StoreUnavailableError as error:
            if not error.worth_repeating:
                raise
        return drive(self.run(BLOCKING, script(source), args))

    def now(self) -> float:
        """The store's time."""
        return int(self.execute("return whole(now)")) / 1000

    def declare(self, declarations: Sequence[Mapping[str, Any]]) -> None:
        """Publish the limits that a worker's code has."""
        by_id: dict[str, list[Mapping[str, Any]]] = {}
        for each in declarations:
            by_id.setdefault(each["id"], []).append(each)
        pairs = [text for name, group in by_id.items() for text in (name, json.dumps(group))]
        if pairs:
            self.execute(_SETTINGS, "declare", *pairs)

    def declared(self, gate: str) -> list[dict[str, Any]]:
        """What the workers have published for one kind of gate."""
        groups = map(json.loads, sorted(self.execute(_SETTINGS, "declared")))
        return [each for group in groups for each in group if each["gate"] == gate]

    def set_by_hand(self, table: str, name: str, value: str | None) -> bool:
        """Set an entry of "limits" or "opened", or unset it with None. True if one was there."""
        return bool(self.execute(_SETTINGS, "set", table, name, value or ""))

    def hand_set(self, table: str) -> dict[str, str]:
        return self.scan(_SETTINGS, "scan", table)

    def scan(self, source: str, *args: Argument) -> dict[str, str]:
        """All the pages of Lua that gives an HSCAN or ZSCAN. The cursor is its last argument."""
        entries: dict[str, str] = {}
        cursor = "0"
        while True:
            cursor, page = self.execute(source, *args, cursor)
            entries |= zip(page[::2], page[1::2], strict=True)
            if cursor == "0":
                return entries

    def log_change(self, action: str, target: str, reason: str | None, by: str | None) -> None:
        """Add to the audit log."""
        entry = {"action": action, "target": target, "reason": reason, "by": by or _this_user()}
        self.execute(_SETTINGS, "log", json.dumps(entry))
        self.on_change()

    def changes(self, most: int) -> list[dict[str, Any]]:
        """The latest entries of the audit log, newest first. `time` is seconds since the epoch."""
        entries = (entry.split(" ", 1) for entry in self.execute(_SETTINGS, "changes", most - 1))
        return [json.loads(text) | {"time": int(number) / 1e6} for number, text in entries]


_SETTINGS = lua("resilience.store", "settings")


def _this_user() -> str:
    user = "unknown"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"
