"""The Redis commands that our scripts use, over SQLite."""

import sqlite3
import time
from collections.abc import Callable, Iterable
from typing import Any

# Every key is a row of `keys`. A hash or sorted set also has rows in `members`.
SCHEMA = """
CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY, value TEXT, expires INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS keys_by_expiry ON keys (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS members (
    key TEXT, member TEXT, value TEXT, score REAL, PRIMARY KEY (key, member)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS members_by_score ON members (key, score) WHERE score IS NOT NULL;
"""

_SWEEP_EVERY_MS = 100
_SCORED = "FROM members WHERE key = ? AND score IS NOT NULL"


class Commands:
    """Each method is the command of its name, and takes and gives what `redis.call` does."""

    def __init__(self, db: sqlite3.Connection, table: Callable[[list[Any]], Any]) -> None:
        self.db = db
        self._run = db.execute
        self._table = table
        self._now = self._swept = 0

    def begin(self) -> None:
        self._run("BEGIN IMMEDIATE")
        self._now = time.time_ns() // 1_000_000
        # Scripts never depend on the moment at which a key expires, so a sweep is enough.
        if abs(self._now - self._swept) >= _SWEEP_EVERY_MS:
            self._swept = self._now
            due = self._run("SELECT key FROM keys WHERE expires <= ? LIMIT 200", (self._now,))
            self.DEL(*(key for (key,) in due.fetchall()))

    def call(self, command: str, *args: str) -> Any:
        reply = getattr(self, command)(*args)
        return self._table(reply) if type(reply) is list else reply

    def TIME(self) -> list[int]:
        return [self._now // 1000, self._now % 1000 * 1000]

    def GET(self, key: str) -> Any:
        row = self._run("SELECT value FROM keys WHERE key = ?", (key,)).fetchone()
        return row[0] if row else False

    def MGET(self, *keys: str) -> list[Any]:
        found = dict(self._run(f"SELECT key, value FROM keys WHERE key IN ({_marks(keys)})", keys))
        return [found.get(key, False) for key in keys]

    def SET(self, key: str, value: str, *options: str) -> Any:
        expires = self._now + int(options[-1]) if "PX" in options else None
        if "KEEPTTL" in options:
            otherwise = "UPDATE SET value = ?2"
        else:
            otherwise = "NOTHING" if "NX" in options else "UPDATE SET value = ?2, expires = ?3"
        insert = f"INSERT INTO keys VALUES (?1, ?2, ?3) ON CONFLICT (key) DO {otherwise}"
        return self._run(insert, (key, value, expires)).rowcount > 0

    def DEL(self, *keys: str) -> int:
        rows = [(key,) for key in keys]
        self.db.executemany("DELETE FROM members WHERE key = ?", rows)
        return self.db.executemany("DELETE FROM keys WHERE key = ?", rows).rowcount

    def PEXPIRE(self, key: str, life: str) -> int:
        update = "UPDATE keys SET expires = ? WHERE key = ?"
        return self._run(update, (self._now + int(life), key)).rowcount

    def HGET(self, key: str, field: str) -> Any:
        return self.HMGET(key, field)[0]

    def HMGET(self, key: str, *fields: str) -> list[Any]:
        query = f"SELECT member, value FROM members WHERE key = ? AND member IN ({_marks(fields)})"
        found = dict(self._run(query, (key, *fields)))
        return [found.get(field, False) for field in fields]

    def HGETALL(self, key: str) -> list[str]:
        return _flat(self._run("SELECT member, value FROM members WHERE key = ?", (key,)))

    def HSET(self, key: str, *pairs: str) -> None:
        self._add(key, "value", pairs[::2], pairs[1::2])

    def HDEL(self, key: str, *fields: str) -> int:
        delete = f"DELETE FROM members WHERE key = ? AND member IN ({_marks(fields)})"
        return self._run(delete, (key, *fields)).rowcount

    ZREM = HDEL

    def HSCAN(self, key: str, cursor: str, _count: str, count: str) -> Any:
        query = (
            "SELECT member, coalesce(value, printf('%d', score)) FROM members "
            "WHERE key = ? AND member > ? ORDER BY member LIMIT ?"
        )
        page = _flat(self._run(query, (key, cursor[1:], int(count))))
        return [f">{page[-2]}" if len(page) == 2 * int(count) else "0", self._table(page)]

    ZSCAN = HSCAN

    def ZADD(self, key: str, score: str, member: str) -> None:
        self._add(key, "score", [member], [score])

    def ZRANGEBYSCORE(self, key: str, low: str, high: str, *limit: str) -> list[str]:
        query = f"SELECT member {_SCORED} AND score BETWEEN ? AND ? ORDER BY score LIMIT ? OFFSET ?"
        offset, count = map(int, limit[1:]) if limit else (0, -1)
        return _flat(self._run(query, (key, float(low), float(high), count, offset)))

    def ZREVRANGE(self, key: str, first: str, last: str, *with_scores: str) -> list[str]:
        columns = "member, printf('%d', score)" if with_scores else "member"
        query = f"SELECT {columns} {_SCORED} ORDER BY score DESC, member DESC LIMIT ? OFFSET ?"
        count = -1 if int(last) == -1 else int(last) - int(first) + 1
        return _flat(self._run(query, (key, count, int(first))))

    def ZREMRANGEBYSCORE(self, key: str, low: str, high: str) -> int:
        delete = f"DELETE {_SCORED} AND score BETWEEN ? AND ?"
        return self._run(delete, (key, float(low), float(high))).rowcount

    def ZREMRANGEBYRANK(self, key: str, _first: str, last: str) -> int:
        """Only in the form that keeps the highest scores: from 0 to a negative rank."""
        return self.ZREM(key, *self.ZREVRANGE(key, str(-int(last) - 1), "-1"))

    def _add(self, key: str, column: str, members: Iterable[str], values: Iterable[str]) -> None:
        self._run("INSERT OR IGNORE INTO keys (key) VALUES (?)", (key,))
        self.db.executemany(
            f"INSERT INTO members (key, member, {column}) VALUES (?1, ?2, ?3) "
            f"ON CONFLICT (key, member) DO UPDATE SET {column} = ?3",
            [(key, member, value) for member, value in zip(members, values, strict=True)],
        )


def _marks(values: tuple[str, ...]) -> str:
    return ",".join("?" * len(values))


def _flat(rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [value for row in rows for value in row]
