"""A function that costs ten cents, and a network that misbehaves on request."""

import contextlib
import socket
import threading
import time

from resilience import StoreUnavailableError, Usage, report_usage
from tests.calls import DIME


def spender(stack, during=lambda: None, cost=DIME):
    """A function that holds ten cents, runs `during`, and costs `cost`."""

    @stack(model="gpt-4o", estimate=Usage(cost=DIME))
    def spend():
        during()
        report_usage(Usage(cost=cost))
        return "done"

    return spend


def is_served(function):
    try:
        function()
    except StoreUnavailableError:
        return False
    return True


def timed(function, *args):
    began = time.monotonic()
    function(*args)
    return time.monotonic() - began


@contextlib.contextmanager
def call_in_flight(stack):
    """A call that has been admitted, and ends with the block."""
    started, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=spender(stack, lambda: (started.set(), release.wait(30))))
    thread.start()
    try:
        assert started.wait(10)
        yield
    finally:
        release.set()
        thread.join()


class Proxy:
    """Passes connections on to a port. What it does to replies can be changed at any time."""

    delay = 0.0
    dribble = 0.0
    """Seconds between the bytes of a reply."""

    def __init__(self, port):
        self.cut_after = []
        """For each of these in turn, the next request that contains it runs and gets no reply."""
        self.hold_back = None
        """A request that contains this is kept in `held`, and not passed on."""
        self.held = []
        self.before_reply = lambda: None
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._sockets = [self._listener]
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        _start(self._accept)
        return self

    def __exit__(self, *exc_info):
        _hang_up(*self._sockets)

    def release(self):
        """Let the requests that were held back reach the server after all."""
        for request in self.held:
            with socket.create_connection(self._target) as server:
                server.sendall(request)
                assert server.recv(65536).startswith(b"*")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += client, server
                cut = threading.Event()
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _start(self._requests, client, server, cut)
                _start(self._replies, client, server, cut)

    def _requests(self, client, server, cut):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 20):
                if self.hold_back and self.hold_back in data:
                    self.held.append(data)
                    continue
                if self.cut_after and self.cut_after[0] in data:
                    self.cut_after.pop(0)
                    cut.set()
                server.sendall(data)
        _hang_up(client, server)

    def _replies(self, client, server, cut):
        with contextlib.suppress(OSError):
            while (data := server.recv(1 << 20)) and not cut.is_set():
                time.sleep(self.delay)
                self.before_reply()
                while self.dribble and data:
                    client.sendall(data[:1])
                    data = data[1:]
                    time.sleep(self.dribble)
                client.sendall(data)
        _hang_up(client, server)


def _start(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
