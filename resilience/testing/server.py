"""A small HTTP/1.1 server on loopback that can misbehave on purpose: one thread a connection."""

import contextlib
import json
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from http.client import responses
from typing import Any

from resilience.testing.request import Request

_CLOSE_WAIT = 2


class Connection:
    """One client's socket. Every method raises `OSError` once the client has gone."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(None)
        self._socket = sock
        self._reader = sock.makefile("rb")

    def read(self) -> Request:
        words = self._reader.readline().decode("latin-1").split()
        if len(words) != 3:
            raise ConnectionAbortedError
        headers = {}
        while line := self._reader.readline().decode("latin-1").strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        body: Any = self._read_body(headers)
        with contextlib.suppress(ValueError):
            body = json.loads(body)
        path, _, query = words[1].partition("?")
        return Request(
            method=words[0],
            path=path,
            query=query,
            headers=headers,
            body=body,
            time=time.monotonic(),
        )

    def _read_body(self, headers: Mapping[str, str]) -> bytes:
        if headers.get("transfer-encoding") != "chunked":
            return self._read_exactly(int(headers.get("content-length", 0)))
        parts = []
        while size := int(self._reader.readline() or b"0", 16):
            parts.append(self._read_exactly(size + 2)[:-2])
        self._read_exactly(2)
        return b"".join(parts)

    def _read_exactly(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionAbortedError
        return data

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def pause(self, seconds: float | None) -> None:
        """Wait, for ever if `seconds` is None, but no longer than the client does."""
        if seconds == 0:
            return
        self._socket.settimeout(seconds)
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            self._socket.settimeout(None)
        else:
            raise ConnectionAbortedError

    def reset_on_close(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def interrupt(self) -> None:
        """End the connection for both sides, and wake the thread that serves it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def head(status: int, headers: Mapping[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} {responses.get(status, 'Error')}\r\n{lines}\r\n".encode("latin-1")


def http_chunk(data: bytes) -> bytes:
    """`data` in chunked transfer encoding, where an empty chunk would end the response."""
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


LAST_CHUNK = b"0\r\n\r\n"


class Server:
    """Calls `handle` for each request. It drops the connection by raising `OSError`."""

    def __init__(self, handle: Callable[[Request, Connection], None], port: int) -> None:
        self._handle = handle
        self._listener = socket.create_server(("127.0.0.1", port), backlog=4096)
        self._listener.settimeout(None)
        self.port: int = self._listener.getsockname()[1]
        self._closed = False
        self._serving: dict[Connection, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="fake-provider", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._listener.accept()
                if self._closed:
                    sock.close()
                    return
                connection = Connection(sock)
            except OSError:
                # The client left while it was queued, or file descriptors ran out.
                time.sleep(0.01)
                continue
            self._serving[connection] = thread = threading.Thread(
                target=self._serve, args=(connection,), name="fake-provider", daemon=True
            )
            thread.start()

    def _serve(self, connection: Connection) -> None:
        try:
            while True:
                self._handle(connection.read(), connection)
        except OSError:
            pass
        finally:
            connection.close()
            del self._serving[connection]

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # A connection is the portable way to wake a thread that is in accept().
        with socket.socket() as waker:
            waker.connect_ex(("127.0.0.1", self.port))
            self._acceptor.join(_CLOSE_WAIT)
        self._listener.close()
        serving = self._serving.copy()
        for connection in serving:
            connection.interrupt()
        deadline = time.monotonic() + _CLOSE_WAIT
        for thread in serving.values():
            thread.join(max(0, deadline - time.monotonic()))
