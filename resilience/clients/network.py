"""Makes blocking HTTP libraries keep our deadlines, by shortening the timeout of each wait.

A library's own timeout starts again with every byte, so a trickle would outlast any deadline.
Outside a request that a stack is sending, these hooks change nothing.
"""

import inspect
import io
import socket
from collections.abc import Callable
from functools import cache, wraps
from math import inf
from types import ModuleType
from typing import Any

import wrapt

from resilience.core.importing import when_imported
from resilience.core.watch import is_sending, seconds_left


@cache
def keep_deadlines() -> None:
    """Hook each library now, or when it is imported."""
    when_imported("httpcore", _hook_httpcore)
    when_imported("httpcore2", _hook_httpcore)
    when_imported("urllib3.connection", _hook_urllib3)


def _shortened(timeout: Any) -> Any:
    left = seconds_left()
    if left == inf:
        return timeout
    if left <= 0:
        raise TimeoutError("timed out")
    return min(timeout, left) if isinstance(timeout, int | float) else left


def _hook_httpcore(httpcore: ModuleType) -> None:
    backend = httpcore._backends.sync
    for stream in (backend.SyncStream, backend.TLSinTLSStream):
        _shorten_timeouts(stream, "read", "write", "start_tls")
    _shorten_timeouts(backend.SyncBackend, "connect_tcp", "connect_unix_socket")
    _shorten_timeouts(httpcore._synchronization.Event, "wait")  # for a connection of the pool


def _shorten_timeouts(owner: type, *methods: str) -> None:
    for name in methods:
        setattr(owner, name, _with_short_timeout(getattr(owner, name)))


def _with_short_timeout(method: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(method).parameters).index("timeout")

    @wraps(method)
    def shortened(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], _shortened(args[position]), *args[position + 1 :])
        else:
            kwargs["timeout"] = _shortened(kwargs.get("timeout"))
        return method(*args, **kwargs)

    return shortened


def _hook_urllib3(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "HTTPConnection._new_conn", _before_sending)
    wrapt.wrap_function_wrapper(module, "HTTPConnection.request", _before_sending)
    wrapt.wrap_function_wrapper(module, "HTTPConnection.getresponse", _get_response)


def _before_sending(method: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    # The pool sets the timeout anew for each request.
    connection.timeout = _shortened(connection.timeout)
    return method(*args, **kwargs)


def _get_response(method: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if not is_sending():
        return method(*args, **kwargs)
    usual = connection.response_class

    def response_on_time(sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
        response = usual(sock, *args, **kwargs)
        response.fp = io.BufferedReader(_TimedReads(response.fp.detach(), sock))
        return response

    connection.response_class = response_on_time
    try:
        return method(*args, **kwargs)
    finally:
        connection.response_class = usual


class _TimedReads(io.RawIOBase):
    """The reads of one response."""

    def __init__(self, raw: Any, sock: socket.socket) -> None:
        self._raw = raw
        self._sock = sock
        self._timeout = sock.gettimeout()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        self._sock.settimeout(_shortened(self._timeout))
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
