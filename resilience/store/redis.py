"""Redis. redis-py makes the connections; we hold them, and wait on them through the port.

One kind of connection so serves threads and any number of event loops, and a request costs one
write and one read, with none of a client's retries to stretch the timeout.
"""

import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import Port
from resilience.core.process import renew_after_fork
from resilience.store.base import Argument, Script, Store

MAX_IDLE_CONNECTIONS = 32


class _Line(NamedTuple):
    connection: Any
    sock: socket.socket
    reader: hiredis.Reader


class RedisStore(Store):
    def __init__(self, pool: redis.ConnectionPool, timeout: float) -> None:
        options = pool.connection_kwargs | {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
        }
        self._new_connection: Callable[[], Any] = lambda: pool.connection_class(**options)
        self._timeout = timeout
        place = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self.name = f"redis://{place}/{options.get('db') or 0}"
        renew_after_fork(self)

    @classmethod
    def from_url(cls, url: str, timeout: float) -> Self:
        return cls(redis.ConnectionPool.from_url(url, protocol=2), timeout)

    @classmethod
    def from_client(cls, client: object, timeout: float) -> Self:
        if not isinstance(client, redis.Redis):
            raise TypeError(f"store must be a URL or a redis.Redis, not {type(client).__name__}.")
        return cls(client.connection_pool, timeout)

    def start_afresh(self) -> None:
        self._idle: list[_Line] = []

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for line in idle:
            line.connection.disconnect()

    async def run(self, port: Port, script: Script, key: str, args: Sequence[Argument]) -> Any:
        try:
            line, reused = self._idle.pop(), True
        except IndexError:
            line, reused = await port.offload(self._connect), False
        try:
            reply = await self._ask(port, line, ("EVALSHA", script.sha, 1, key, *args))
            if isinstance(reply, hiredis.ReplyError) and str(reply).startswith("NOSCRIPT"):
                reply = await self._ask(port, line, ("EVAL", script.source, 1, key, *args))
        except BaseException as error:
            # A reply may still come on this connection, and would answer someone else's request.
            line.connection.disconnect()
            if not isinstance(error, OSError | hiredis.ProtocolError):
                raise
            self.close()
            raise self._unavailable(error, reused and not isinstance(error, TimeoutError)) from None
        if len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(line)
        else:
            line.connection.disconnect()
        if isinstance(reply, hiredis.ReplyError):
            raise self._unavailable(reply, False)
        return reply

    def _connect(self) -> _Line:
        connection = self._new_connection()
        try:
            connection.connect()
        except (redis.RedisError, OSError) as error:
            raise self._unavailable(error, False) from None
        return _Line(connection, connection._sock, hiredis.Reader(encoding="utf-8"))

    async def _ask(self, port: Port, line: _Line, command: Any) -> Any:
        _, sock, reader = line
        await port.send(sock, hiredis.pack_command(command), self._timeout)
        while True:
            data = await port.receive(sock, self._timeout)
            if not data:
                raise ConnectionResetError("the server closed the connection")
            reader.feed(data)
            if (reply := reader.gets()) is not False:
                return reply

    def _unavailable(self, error: BaseException, worth_repeating: bool) -> StoreUnavailableError:
        message = f"The store at {self.name} is unavailable: {error}"
        return StoreUnavailableError(message, worth_repeating=worth_repeating)
