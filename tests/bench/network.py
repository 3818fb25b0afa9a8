"""A distant Redis and a provider, each in a process of its own, so that their work is not timed."""

import multiprocessing
import socket
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

from resilience.testing import FakeProvider, Reply
from resilience.testing.endpoints import Endpoints
from tests.bench.workload import REPLY

_SPAWN = multiprocessing.get_context("spawn")


@contextmanager
def _elsewhere(serve, *args):
    """Gives what `serve` announces."""
    receiver, sender = _SPAWN.Pipe(duplex=False)
    process = _SPAWN.Process(target=serve, args=(sender, *args), daemon=True)
    process.start()
    sender.close()
    try:
        yield receiver.recv()
    finally:
        process.kill()
        process.join()
        receiver.close()


@contextmanager
def provider_process(chunks=None):
    with _elsewhere(_provide, Reply(chunks=chunks) if chunks else REPLY) as url:
        yield Endpoints(url)


def _provide(announce, reply):
    provider = FakeProvider(keep=0)
    provider.always(reply)
    announce.send(provider.url)
    threading.Event().wait()


class Proxy(NamedTuple):
    url: str
    counter: object

    @property
    def round_trips(self):
        return self.counter.value


@contextmanager
def proxy(server, delay):
    """Holds each request to Redis for `delay` seconds, and counts them. A pipeline is one."""
    counter = _SPAWN.Value("q")
    with _elsewhere(_listen, server.port, delay, counter) as port:
        yield Proxy(f"redis://127.0.0.1:{port}", counter)


def _listen(announce, port, delay, counter):
    def hold():
        with counter.get_lock():
            counter.value += 1
        time.sleep(delay)

    listener = socket.create_server(("127.0.0.1", 0))
    announce.send(listener.getsockname()[1])
    while True:
        client, _ = listener.accept()
        redis = socket.create_connection(("127.0.0.1", port))
        for ends in ((client, redis, hold), (redis, client, lambda: None)):
            threading.Thread(target=_forward, args=ends, daemon=True).start()


def _forward(source, sink, before):
    with suppress(OSError), source:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65_536):
            before()
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
