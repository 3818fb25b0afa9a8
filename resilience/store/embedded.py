"""The embedded store: the scripts that Redis runs, through lupa, each in one SQLite transaction."""

import hashlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import Port
from resilience.core.records import new_id
from resilience.store.base import FORMAT_VERSION, Argument, Patience, Script, Store, lua
from resilience.store.commands import SCHEMA, Commands

LOCK_PATIENCE = 5.0
"""Seconds to wait for other processes' transactions."""

_RUNTIME = lua("resilience.store", "runtime")
_DAMAGED = "Move it aside, which starts its budgets again from zero"
_WAYS_OUT = {
    sqlite3.SQLITE_BUSY: "End the process that keeps it locked",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}

_stores: "weakref.WeakSet[EmbeddedStore]" = weakref.WeakSet()
_forking: "list[EmbeddedStore]" = []
_fork_lock = threading.Lock()


class EmbeddedStore(Store):
    """In a file that all the processes on the host share or, with no path, in private memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.name = f"sqlite:///{path}" if path else f"memory://{new_id()}"
        self._lock: Any = threading.RLock()
        self._commands: Commands | None = None
        self._scripts: dict[str, Any] = {}
        with _fork_lock:
            _stores.add(self)

    async def run(self, port: Port, script: Script, key: str, args: Sequence[Argument]) -> Any:
        # The wait for other processes is ours and not SQLite's, so that it never blocks a loop.
        patience = None
        while True:
            try:
                with self._lock:
                    return self._transact(script, key, args)
            except (sqlite3.Error, OSError) as error:
                busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                patience = patience or Patience(LOCK_PATIENCE)
                if not (busy and await patience.pause(port)):
                    self.close()
                    raise self._unusable(error) from None

    @property
    def is_inside(self) -> bool:
        return bool(self._lock._is_owned())

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _unusable(self, error: Exception) -> StoreUnavailableError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        way_out = _WAYS_OUT.get(code, "Make it writable and see that its disk has room")
        return StoreUnavailableError(
            f"The store at {self._path} cannot be used: {error}. {way_out}, or choose another "
            "with store= or RESILIENCE_STORE"
        )

    def _disconnect(self) -> None:
        if self._path and self._commands and not self._commands.db.in_transaction:
            self._commands.db.close()
            self._commands = None

    def _transact(self, script: Script, key: str, args: Sequence[Argument]) -> Any:
        commands = self._commands or self._connect()
        if commands.db.in_transaction:  # A finalizer or signal handler has interrupted a script.
            raise StoreUnavailableError("The store is in use on this thread", interrupted=True)
        function = self._scripts.get(script.sha)
        if function is None:
            function = self._scripts[script.sha] = self._load(script.source)
        texts = [arg.decode() if isinstance(arg, bytes) else str(arg) for arg in args]
        try:
            with commands.db:  # which rolls back on an error
                reply = _from_lua(function(*commands.begin(), key, *texts))
                commands.commit()
                return reply
        except self._lua_error as error:
            raise self.script_failed(str(error)) from None

    def _connect(self) -> Commands:
        from lupa.lua51 import LuaError, LuaRuntime

        self._lua_error: type[Exception] = LuaError
        if self._path:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing any handle on an existing file would drop this process's locks on it.
            if not self._path.exists():
                self._path.touch(mode=0o600)
        db = sqlite3.connect(
            self._path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            _prepare(db)
        except BaseException:
            db.close()
            raise
        self._lua = LuaRuntime(register_eval=False, register_builtins=False)
        self._commands = Commands(db, self._lua.table_from)
        self._load = self._lua.execute(_RUNTIME, self._commands, _sha1hex)
        self._scripts.clear()
        return self._commands


def _prepare(db: sqlite3.Connection) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise sqlite3.DatabaseError("a newer release of llm-resilience wrote it")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")
    if version == 0:
        db.executescript(f"BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version={FORMAT_VERSION}; COMMIT;")


def _sha1hex(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


def _from_lua(value: Any) -> Any:
    """A script's result as Redis would reply with it."""
    if value is None or value is False:
        return None
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return int(value)
    return [_from_lua(value[index + 1]) for index in range(len(value))]


def _before_fork() -> None:
    # SQLite's locks do not survive a fork, and a child that inherits a connection believes they do.
    _fork_lock.acquire()
    _forking.extend(_stores)
    for store in _forking:
        store._lock.acquire()
        store._disconnect()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
