"""Redis. redis-py makes the connections; we hold them, and wait on them through the port.

One kind of connection so serves threads and any number of event loops, and a request costs one
write and one read, with none of a client's retries to stretch the timeout.
"""

import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import hiredis
from redis import ResponseError

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import BLOCKING, Port, drive
from resilience.core.process import renew_after_fork
from resilience.store.addresses import Servers
from resilience.store.base import Argument, Patience, Script, Store

MAX_IDLE_CONNECTIONS = 128
MAX_DIALLING = 16
_DIAL_TIMEOUT = 2.0
"""A connection that is too slow for the call that asked for it still serves the next."""
_LEARN_NODES_EVERY = 60.0

_NOT_RUN_YET = ("NOSCRIPT", "MOVED ", "ASK ", "TRYAGAIN")
_SERVER_STATES = (
    *_NOT_RUN_YET,
    *("OOM", "READONLY", "LOADING", "BUSY", "MISCONF", "NOREPLICAS", "MASTERDOWN", "CLUSTERDOWN"),
    *("NOAUTH", "NOPERM", "DENIED", "ERR max ", "ERR The user executing", "ERR ACL"),
)


class _Line(NamedTuple):
    connection: Any
    sock: socket.socket
    reader: hiredis.Reader


class _Pool(list[_Line]):
    """The idle connections among those made since the last hang-up."""

    def __init__(self) -> None:
        self.open: set[socket.socket] = set()

    def drop(self, line: _Line) -> None:
        self.open.discard(line.sock)
        line.connection.disconnect()


class RedisStore(Store):
    is_remote = True

    def __init__(self, servers: Servers, timeout: float) -> None:
        self.name = servers.name
        self.timeout = timeout
        self._servers = servers
        self._learnt_at = -inf
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._idle = _Pool()
        self._dialling: set[Future[_Line]] = set()

    def close(self) -> None:
        self._hang_up()
        self._servers.close()

    async def run(self, port: Port, script: Script, key: str, args: Sequence[Argument]) -> Any:
        idle, began = self._idle, monotonic()
        try:
            line = idle.pop()
        except IndexError:
            pass
        else:
            command = ("EVALSHA", script.sha, 1, key, *args)
            reply = await self._ask(port, line, idle, command, self.timeout, began)
            if type(reply) is not hiredis.ReplyError:
                return reply
            if not self._may_repeat(reply):
                raise self._refused(reply)
        patience = Patience(self.timeout - min(monotonic() - began, self.timeout / 2))
        while True:
            reply = await self._ask_anew(port, ("EVAL", script.source, 1, key, *args), patience)
            if type(reply) is not hiredis.ReplyError:
                return reply
            if not (self._may_repeat(reply) and await patience.pause(port)):
                raise self._refused(reply)

    def command(self, *words: Argument) -> Any:
        """The reply to one command, or None if the server refuses it. Blocks."""
        reply = drive(self._ask_anew(BLOCKING, words, Patience(self.timeout)))
        return None if type(reply) is hiredis.ReplyError else reply

    def follow(self) -> None:
        if self._servers.has_moved():
            self._hang_up()
        if self._servers.cluster and monotonic() - self._learnt_at > _LEARN_NODES_EVERY:
            self._servers.learn(self.command("CLUSTER", "SLOTS") or [])
            self._learnt_at = monotonic()

    def _may_repeat(self, reply: Exception) -> bool:
        # ASK is never followed. Our one declared key does not exist, so while its slot migrates
        # neither node runs the script, which would see only a part of the namespace.
        text = str(reply)
        if text.startswith("MOVED "):
            self._servers.redirect(text.split()[-1])
            self._hang_up()
        return text.startswith(_NOT_RUN_YET)

    async def _ask_anew(self, port: Port, command: Any, patience: Patience) -> Any:
        line, idle = await self._find_line(port, patience)
        began = monotonic()
        reply = await self._ask(
            port, line, idle, command, max(patience.left, self.timeout / 5), began
        )
        patience.left -= min(monotonic() - began, self.timeout / 2)
        return reply

    async def _ask(
        self, port: Port, line: _Line, idle: _Pool, command: Any, wait: float, began: float
    ) -> Any:
        """`idle` is where the line came from. If all were hung up since, it goes with them."""
        _, sock, reader = line
        # hiredis crashes if a signal's handler raises, as on Ctrl-C, while it formats a number.
        words: Any = tuple([f"{word}" if type(word) is int else word for word in command])
        try:
            await port.send(sock, hiredis.pack_command(words), wait)
            left = wait
            while True:
                try:
                    data = await port.receive(sock, left)
                except TimeoutError:
                    data = _arrived_meanwhile(sock)
                if not data:
                    raise ConnectionResetError("the server closed the connection")
                reader.feed(data)
                if (reply := reader.gets()) is not False:
                    break
                left = max(began + wait - monotonic(), 0.001)
        except BaseException as error:
            # A reply may still come on this connection, and would answer someone else's request.
            idle.drop(line)
            if not isinstance(error, OSError | hiredis.ProtocolError):
                raise
            raise self._unavailable(error, not isinstance(error, TimeoutError)) from None
        if len(idle) < MAX_IDLE_CONNECTIONS:
            idle.append(line)
        else:
            idle.drop(line)
        return reply

    async def _find_line(self, port: Port, patience: Patience) -> tuple[_Line, _Pool]:
        """A new connection, or one that another caller hands back meanwhile."""
        dial: Future[_Line] | None = None
        idle, refusal = self._idle, None
        try:
            while True:
                if dial is not None and dial.done():
                    made, dial = dial, None
                    if (refusal := made.exception()) is None:
                        return made.result(), idle
                    # A server that takes no new connection may still serve those that it has.
                    if not self._idle.open:
                        raise self._unavailable(refusal)
                with suppress(IndexError):
                    current = self._idle
                    return current.pop(), current
                if dial is None and refusal is None and len(self._dialling) < MAX_DIALLING:
                    idle = self._idle
                    dial = self._dial(idle)
                if not await patience.pause(port):
                    raise self._unavailable(refusal or "connecting timed out")
        finally:
            if dial is not None:
                dial.add_done_callback(partial(_keep_for_later, idle))

    def _dial(self, pool: _Pool) -> "Future[_Line]":
        """Connect on a thread of its own, as a name lookup has no timeout."""
        dial: Future[_Line] = Future()

        def connect() -> None:
            try:
                connection = self._servers.connect(max(self.timeout, _DIAL_TIMEOUT))
                if pool.open:
                    _confirm(connection)
            except Exception as error:  # A credential provider may raise anything.
                dial.set_exception(error)
            else:
                reader = hiredis.Reader(encoding="utf-8", errors="surrogateescape")
                pool.open.add(connection._sock)
                dial.set_result(_Line(connection, connection._sock, reader))

        self._dialling.add(dial)
        dial.add_done_callback(self._dialling.discard)
        try:
            threading.Thread(target=connect, name="resilience-connect", daemon=True).start()
        except RuntimeError:  # No thread starts once the interpreter is exiting.
            connect()
        return dial

    def _hang_up(self) -> None:
        idle, self._idle = self._idle, _Pool()
        with suppress(IndexError):
            while True:
                idle.drop(idle.pop())

    def _refused(self, reply: Exception) -> StoreUnavailableError:
        # Redis 6 puts "Error running script ...: -" first.
        if str(reply).rpartition(": -")[2].startswith(_SERVER_STATES):
            return self._unavailable(reply)
        return self.script_failed(self._servers.without_secrets(str(reply)))

    def _unavailable(self, why: object, worth_repeating: bool = False) -> StoreUnavailableError:
        # The next connection looks for the server again: it may have been replaced.
        self._hang_up()
        self._servers.rotate()
        reason = self._servers.without_secrets(str(why)).partition(" script: ")[0][:200].rstrip(".")
        message = f"The store at {self.name} is unavailable: {reason}"
        return StoreUnavailableError(message, worth_repeating=worth_repeating)


def _confirm(connection: Any) -> None:
    """A full server accepts a connection and then refuses it, which would pass for an outage."""
    connection.send_command("TIME")
    with suppress(ResponseError):  # Any other error shows that it serves this connection.
        connection.read_response()


def _keep_for_later(idle: _Pool, dial: "Future[_Line]") -> None:
    if dial.exception() is None:
        idle.append(dial.result())


def _arrived_meanwhile(sock: socket.socket) -> bytes:
    """In a busy process, a timer may ring before a reply that came in time is noticed."""
    sock.setblocking(False)
    try:
        return sock.recv(65536)
    except OSError:
        raise TimeoutError("timed out") from None
