"""SQLAlchemy connections to SQLite and PostgreSQL, and the few places where their SQL differs."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic_core import to_json

from resilience.core.process import renew_after_fork
from resilience.history.errors import HistoryUnavailableError
from resilience.history.rows import Row

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

REVISION = "0001"
"""The latest migration."""
LOCK_KEY = 0x7265_7369_6C69
LOCK_SECONDS = 10
_DEFAULTS = {"connect_timeout": 3, "tcp_user_timeout": 30_000, "client_encoding": "utf8"}


class Database:
    """Holds one connection for writing. SQL is written with `?` for its parameters."""

    name: str
    """Says where it is, without any password."""
    dialect: str
    _find_tables: str

    def __init__(self) -> None:
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self.lock = threading.RLock()
        self._engine: Engine | None = None
        self._connection: Connection | None = None

    def load(self) -> "Engine":
        """SQLAlchemy is slow to import, so that is left to the first thread that needs it."""
        if self._engine is None:
            with _loading:
                from sqlalchemy import NullPool, create_engine

                self._engine = create_engine(
                    f"{self.dialect}://", creator=self.open, poolclass=NullPool
                )
        return self._engine

    def connect(self) -> "Connection":
        """A new connection that commits each statement, to a database with up-to-date tables."""
        connection = self.load().connect()
        # Or else a forked child that drops it would end it for the parent too.
        connection.detach()
        try:
            if not self._is_current(connection):
                self._migrate(connection)
        except BaseException:
            _discard(connection)
            raise
        return connection

    def connect_to_read(self) -> "Connection":
        return self.connect()

    @contextmanager
    def transaction(self, *, alone: bool = False) -> Iterator[None]:
        """`alone` keeps all other writers out, as changes to the totals require."""
        with self.lock:
            self.run(self._begin(alone))
            try:
                yield
            except BaseException:
                self.close()
                raise
            self.run("COMMIT")

    def run(self, sql: str, *parameters: Any) -> Sequence[Any]:
        with self.lock:
            self._connection = self._connection or self.connect()
            try:
                result = self._connection.exec_driver_sql(self._marked(sql), parameters)
                return result.all() if result.returns_rows else []
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                _discard(connection)

    def open(self) -> Any:
        raise NotImplementedError

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
        """Rows that are there already are left out, so a batch can be sent again."""
        raise NotImplementedError

    def scrub(self) -> None:
        """Leave no copy of what was deleted, where that is in our hands."""

    def explain(self, error: BaseException) -> str:
        # SQLAlchemy's own message would quote the rows.
        reason = self._reason(getattr(error, "orig", None) or error)
        return f"The history at {self.name} cannot be used: {reason}"

    def _reason(self, error: BaseException) -> str:
        return str(error).strip().partition("\n")[0] or type(error).__name__

    def _marked(self, sql: str) -> str:
        return sql

    def _begin(self, alone: bool) -> str:
        raise NotImplementedError

    def _is_current(self, connection: "Connection") -> bool:
        if not connection.exec_driver_sql(self._find_tables).scalar():
            return False
        revision: str = connection.exec_driver_sql("SELECT * FROM resilience_version").scalar_one()
        if revision > REVISION:
            raise HistoryUnavailableError("a newer release of llm-resilience wrote it")
        return revision == REVISION

    def _migrate(self, connection: "Connection") -> None:
        """In one transaction and alone, since many workers may start at once."""
        with _loading:  # Alembic also keeps its state in globals.
            from alembic import command, config

            options = config.Config(attributes={"connection": connection})
            options.set_main_option("script_location", f"{__package__}:migrations")
            connection.exec_driver_sql(self._begin(alone=True))
            command.upgrade(options, "head")
            connection.commit()


class SQLite(Database):
    dialect = "sqlite"
    _find_tables = "SELECT count(*) FROM sqlite_master WHERE name = 'resilience_version'"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.name = path, str(path)
        _files.add(self)

    def open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # SQLite gives its other files the same mode.
            self.path.touch(mode=0o600, exist_ok=False)
        connection = sqlite3.connect(
            self.path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Of several that switch to WAL at once, one does it, and the others are refused.
        with suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA journal_mode=WAL").fetchall()
        connection.executescript("PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON")
        return connection

    def connect_to_read(self) -> "Connection":
        # A mistyped path must not become a new file.
        return (self if self.path.exists() else _NoFile(self.path)).connect()

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
        # executemany gives up the GIL at each row, and a busy caller keeps it for 5 ms each time.
        # Statements come in a few sizes, so that they stay prepared.
        head, marks = f"{table} ({', '.join(columns)})", f"({', '.join('?' * len(columns))})"
        done = 0
        for size in (512, 128, 32, 8, 1):
            while len(rows) - done >= size:
                sql = f"INSERT OR IGNORE INTO {head} VALUES {', '.join([marks] * size)}"
                self.run(sql, *chain.from_iterable(rows[done : done + size]))
                done += size

    def scrub(self) -> None:
        self.run("PRAGMA wal_checkpoint(TRUNCATE)")

    def _begin(self, alone: bool) -> str:
        return "BEGIN IMMEDIATE"


class _NoFile(SQLite):
    def open(self) -> sqlite3.Connection:
        return sqlite3.connect(":memory:", isolation_level=None)


class PostgreSQL(Database):
    dialect = "postgresql+psycopg"
    _find_tables = "SELECT to_regclass('resilience_version')"

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self.name = "postgresql://" + url.partition("://")[2].rpartition("@")[2].partition("?")[0]

    def load(self) -> "Engine":
        try:
            return super().load()
        except ModuleNotFoundError:
            raise HistoryUnavailableError("install llm-resilience[postgres]") from None

    def open(self) -> Any:
        import psycopg

        options: dict[str, Any] = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(self._url)
        return psycopg.connect(autocommit=True, prepare_threshold=None, **options)

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
        # As one JSON parameter, the rows cost this process least.
        if rows:
            names = ", ".join(columns)
            self.run(
                f"INSERT INTO {table} ({names}) SELECT {names} FROM "
                f"json_populate_recordset(NULL::{table}, ?::json) ON CONFLICT DO NOTHING",
                to_json([dict(zip(columns, row, strict=True)) for row in rows]).decode(),
            )

    def _reason(self, error: BaseException) -> str:
        # The driver quotes a URL that it cannot read, and the parts of one that it misread.
        if type(error).__name__ == "ProgrammingError" or self._url.count("@") > 1:
            return "its URL is not valid. Percent-encode any special characters in the password."
        reason = super()._reason(error)
        with suppress(ValueError):
            if password := urlsplit(self._url).password:
                reason = reason.replace(password, "***")
        return reason

    def _marked(self, sql: str) -> str:
        return sql.replace("?", "%s")

    def _begin(self, alone: bool) -> str:
        return (
            f"BEGIN; SET LOCAL lock_timeout = '{LOCK_SECONDS}s';"
            "SET LOCAL idle_in_transaction_session_timeout = '30s';"
            f"SELECT pg_advisory_xact_lock{'' if alone else '_shared'}({LOCK_KEY})"
        )


def open_database(place: Path | str) -> Database:
    """Nothing connects until it is first used."""
    return SQLite(place) if isinstance(place, Path) else PostgreSQL(place)


def _discard(connection: "Connection") -> None:
    # Not `close`, which would first ask a server that may be gone to roll back.
    if not connection.invalidated:
        connection.connection.dbapi_connection.close()  # type: ignore[union-attr]


# A child must inherit neither a half-done import nor an open SQLite file, whose locks it would
# believe that it held.
_loading = threading.RLock()
_files: "weakref.WeakSet[SQLite]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.locks = []
    for file in sorted(_files, key=id):
        file.lock.acquire()
        _forking.locks.append(file.lock)
        file.close()
    _loading.acquire()


def _in_parent() -> None:
    for lock in (_loading, *_forking.locks):
        lock.release()


def _in_child() -> None:
    global _loading
    _loading = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
