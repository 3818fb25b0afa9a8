"""An LLM provider on loopback that follows a script and keeps the bill."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Self

from budgets.usage import Usage
from resilience.testing.endpoints import Endpoints
from resilience.testing.exchange import Exchange
from resilience.testing.protocols import route
from resilience.testing.reply import Reply
from resilience.testing.request import Request
from resilience.testing.script import Script, Step, split_model
from resilience.testing.server import Connection, Server

_TOKEN_KINDS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


class FakeProvider(Endpoints):
    """Speaks the OpenAI, Anthropic, Gemini and Bedrock protocols from the moment it is built.

    `keep` is how many of the latest requests to remember: None for all, 0 for none. The counts
    and the bill cover every request either way.
    """

    def __init__(self, *, keep: int | None = None, port: int = 0) -> None:
        self._changed = threading.Condition()
        self._script = Script()
        self._requests: deque[Request] = deque(maxlen=keep)
        self._tally: Counter[tuple[str, str | None]] = Counter()
        self._serial = 0
        self._open = 0
        self._server = Server(self._handle, port)
        super().__init__(f"http://127.0.0.1:{self._server.port}")

    def script(self, model: str | Step, /, *steps: Step) -> None:
        """Queue replies, each used once: for one model, or with no name given, for any."""
        name, steps = split_model(model, steps)
        with self._changed:
            self._script.steps[name].extend(steps)

    def always(self, model: str | Step, step: Step | None = None, /) -> None:
        """Set the reply for when no step is queued: for one model, or for all the others."""
        name, steps = split_model(model, () if step is None else (step,))
        with self._changed:
            self._script.standing[name] = steps[-1]

    def reset(self) -> None:
        """Forget the script, the requests and the bill."""
        with self._changed:
            self._script = Script()
            self._requests.clear()
            self._tally.clear()

    @property
    def requests(self) -> list[Request]:
        with self._changed:
            return list(self._requests)

    @property
    def open_responses(self) -> int:
        """Requests that are neither answered in full nor given up by their client."""
        return self._open

    def count(self, model: str | None = None) -> int:
        """How many requests arrived, for one model or in all."""
        return self._total("requests", model)

    def billed(self, model: str | None = None) -> int:
        """How many of them a provider would charge for."""
        return self._total("billed", model)

    def billed_usage(self, model: str | None = None) -> Usage:
        """The tokens of the billed requests."""
        totals: dict[str, Any] = {kind: self._total(kind, model) for kind in _TOKEN_KINDS}
        return Usage(**totals)

    def wait_for_requests(self, count: int, model: str | None = None, timeout: float = 5) -> None:
        """Block until `count` requests have arrived."""
        self._wait(lambda: self.count(model) >= count, timeout, f"fewer than {count} requests came")

    def wait_until_idle(self, timeout: float = 5) -> None:
        """Block until no response is open. It takes a moment to notice that a client has gone."""
        self._wait(lambda: not self._open, timeout, "a response is still open")

    def close(self) -> None:
        """Stop listening and drop every connection."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Endpoints], tuple[str]]:
        """Another process gets the way here; the script and the bill stay in this one."""
        return Endpoints, (self.url,)

    def __repr__(self) -> str:
        return f"<FakeProvider {self.url}: {self.count()} requests, {self._open} open>"

    def _wait(self, condition: Callable[[], bool], timeout: float, complaint: str) -> None:
        with self._changed:
            if not self._changed.wait_for(condition, timeout):
                raise AssertionError(f"After {timeout} s, {complaint}: {self!r}")

    def _total(self, what: str, model: str | None) -> int:
        with self._changed:
            return self._tally[what, model]

    def _handle(self, request: Request, connection: Connection) -> None:
        protocol = route(request)
        with self._changed:
            step = self._script.take(request.model)
            self._serial += 1
            id = f"req_{self._serial}"
        try:
            reply = step if isinstance(step, Reply) else step(request)
            exchange = Exchange(id, request, protocol, reply)
        except Exception as error:
            # A 400 is never retried, so a mistake in the script or the request reaches the test.
            message = f"The fake provider could not make its reply: {error!r}"
            exchange = Exchange(id, request, None, Reply(status=400, error_message=message))
        self._note(request)
        try:
            last_bytes = exchange.play(connection)
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify_all()
        connection.send(last_bytes)

    def _note(self, request: Request) -> None:
        amounts = {"requests": 1, "billed": int(request.billed)}
        if request.usage:
            amounts |= {kind: getattr(request.usage, kind) for kind in _TOKEN_KINDS}
        with self._changed:
            self._open += 1
            self._requests.append(request)
            for model in {request.model, None}:
                for what, amount in amounts.items():
                    self._tally[what, model] += amount
            self._changed.notify_all()
