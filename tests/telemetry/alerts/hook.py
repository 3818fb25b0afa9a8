"""A webhook on loopback that follows a script, and a way to spend known amounts."""

import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from resilience import Price, Usage, context, report_usage
from tests.servers import wait_until

SECRET_PATH = "/services/T0/B0/hookcanary"
PRICES = {"m": Price(input=10_000, output=0)}  # a cent a token


def spend(stack, cents, **labels):
    """Make one call that holds and costs exactly this much."""
    usage = Usage(input_tokens=cents, output_tokens=0)

    @stack(model="m", estimate=usage)
    def call():
        report_usage(usage)

    with context(**labels):
        call()


class Answer(NamedTuple):
    status: int = 200
    body: str = "ok"
    headers: dict = {}
    delay: float = 0


class Post(NamedTuple):
    body: bytes
    headers: dict
    time: float

    @property
    def json(self):
        return json.loads(self.body)


class Hook:
    """`seen` has every post, and `posts` those that it accepted."""

    def __init__(self):
        self.seen, self.posts, self.script = [], [], deque()
        self.standing = Answer()
        self.release = threading.Event()
        """Ends every delay."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hook = self
        self._server.handle_error = lambda *_: None  # a killed worker cannot be answered
        self.url = f"http://127.0.0.1:{self._server.server_port}{SECRET_PATH}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def texts(self):
        return [post.json["text"] for post in self.posts]

    @property
    def kinds(self):
        return [post.json["kind"] for post in self.posts]

    def wait_for(self, count, timeout=10):
        wait_until(lambda: len(self.posts) >= count, timeout, f"{count} posts")

    def close(self):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server.hook
        body = self.rfile.read(int(self.headers["Content-Length"]))
        post = Post(body, {k.lower(): v for k, v in self.headers.items()}, time.monotonic())
        answer = hook.script.popleft() if hook.script else hook.standing
        hook.seen.append(post)
        hook.release.wait(answer.delay)
        if answer.status == 200:
            hook.posts.append(post)
        self.send_response(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.body.encode())

    def log_message(self, *_):
        pass
