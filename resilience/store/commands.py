"""The Redis commands that our scripts use, over SQLite. `runtime.lua` has the rest."""

import sqlite3
import time
from collections.abc import Callable, Iterable
from typing import Any

# A hash or sorted set has a row for each member, and a string has one whose member is ''.
SCHEMA = """
CREATE TABLE IF NOT EXISTS members (
    key TEXT, member TEXT, value TEXT, score REAL, PRIMARY KEY (key, member)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS members_by_score ON members (key, score) WHERE score IS NOT NULL;
CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY, expires INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS keys_by_expiry ON keys (expires);
"""

_SWEEP_EVERY_MS = 100
_SCORED = "FROM members WHERE key = ? AND score IS NOT NULL"


class Commands:
    """Each method in capitals is that command, and takes and gives what `redis.call` does."""

    def __init__(self, db: sqlite3.Connection, table: Callable[[Iterable[Any]], Any]) -> None:
        self.db = db
        self._run = db.execute
        self._table = table
        self._now = self._swept = 0
        self._begun = self._committed = None

    def begin(self) -> tuple[int, bool]:
        """Gives the time in ms, and whether the data is as our last script left it."""
        self._run("BEGIN IMMEDIATE")
        last, self._begun = self._begun, self._run("PRAGMA data_version").fetchone()
        self._now = time.time_ns() // 1_000_000
        # Scripts never depend on the moment at which a key expires, so a sweep is enough.
        if abs(self._now - self._swept) >= _SWEEP_EVERY_MS:
            self._swept = self._now
            query = "SELECT key FROM keys WHERE expires <= ? LIMIT 200"
            if due := _flat(self._run(query, (self._now,))):
                self.DEL(*due)
                return self._now, False
        return self._now, last is self._committed and last == self._begun

    def commit(self) -> None:
        begun = self._begun  # A finalizer may begin the next at once.
        self._run("COMMIT")
        self._committed = begun

    def put(self, *rows: str) -> None:
        """Write each key, member and value."""
        self._run(
            f"INSERT INTO members (key, member, value) VALUES {_marks('(?,?,?)', len(rows) // 3)} "
            "ON CONFLICT (key, member) DO UPDATE SET value = excluded.value",
            rows,
        )

    def get(self, key: str, member: str) -> Any:
        query = "SELECT value FROM members WHERE key = ? AND member = ?"
        row = self._run(query, (key, member)).fetchone()
        return row[0] if row else False

    def DEL(self, *keys: str) -> None:
        for table in "members", "keys":
            self._run(f"DELETE FROM {table} WHERE key IN ({_marks('?', len(keys))})", keys)

    def PEXPIRE(self, key: str, life: str) -> None:
        self._run(
            "REPLACE INTO keys (key, expires) SELECT key, ? FROM members WHERE key = ? LIMIT 1",
            (self._now + int(life), key),
        )

    def PERSIST(self, key: str) -> None:
        self._run("DELETE FROM keys WHERE key = ?", (key,))

    def HGETALL(self, key: str) -> Any:
        return self._list("SELECT member, value FROM members WHERE key = ?", key)

    def HDEL(self, key: str, *fields: str) -> None:
        delete = f"DELETE FROM members WHERE key = ? AND member IN ({_marks('?', len(fields))})"
        self._run(delete, (key, *fields))

    ZREM = HDEL

    def HSCAN(self, key: str, cursor: str, _count: str, count: str) -> Any:
        query = (
            "SELECT member, coalesce(value, printf('%d', score)) FROM members "
            "WHERE key = ? AND member > ? ORDER BY member LIMIT ?"
        )
        page = _flat(self._run(query, (key, cursor[1:], int(count))))
        following = f">{page[-2]}" if len(page) == 2 * int(count) else "0"
        return self._table([following, self._table(page)])

    ZSCAN = HSCAN

    def ZADD(self, key: str, score: str, member: str) -> None:
        self._run(
            "INSERT INTO members (key, member, score) VALUES (?, ?, ?) "
            "ON CONFLICT (key, member) DO UPDATE SET score = excluded.score",
            (key, member, score),
        )

    def ZRANGEBYSCORE(self, key: str, low: str, high: str, *limit: str) -> Any:
        query = f"SELECT member {_SCORED} AND score BETWEEN ? AND ? ORDER BY score LIMIT ? OFFSET ?"
        offset, count = map(int, limit[1:]) if limit else (0, -1)
        return self._list(query, key, float(low), float(high), count, offset)

    def ZREVRANGE(self, key: str, first: str, last: str, *with_scores: str) -> Any:
        columns = "member, printf('%d', score)" if with_scores else "member"
        query = f"SELECT {columns} {_SCORED} ORDER BY score DESC, member DESC LIMIT ? OFFSET ?"
        count = -1 if int(last) == -1 else int(last) - int(first) + 1
        return self._list(query, key, count, int(first))

    def ZREMRANGEBYSCORE(self, key: str, low: str, high: str) -> None:
        self._run(f"DELETE {_SCORED} AND score BETWEEN ? AND ?", (key, float(low), float(high)))

    def ZREMRANGEBYRANK(self, key: str, _first: str, last: str) -> None:
        """Only in the form that keeps the highest scores: from 0 to a negative rank."""
        rest = f"SELECT member {_SCORED} ORDER BY score DESC, member DESC LIMIT -1 OFFSET ?"
        delete = f"DELETE FROM members WHERE key = ? AND member IN ({rest})"
        self._run(delete, (key, key, -int(last) - 1))

    def _list(self, query: str, *values: object) -> Any:
        return self._table(_flat(self._run(query, values)))


def _marks(mark: str, count: int) -> str:
    return ",".join([mark] * count)


def _flat(rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [value for row in rows for value in row]
