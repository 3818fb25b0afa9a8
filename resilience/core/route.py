"""The interface between the stack and a client library."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from resilience.core.errors import UnsuitableTargetError
from resilience.core.failure import Failure
from resilience.core.format import Format, Reading

if TYPE_CHECKING:
    from resilience.core.call import Call
    from resilience.core.stream import Stream

Source = tuple[Any, Callable[[], Any]]
"""A stream's iterator (async for an async call), and the function that closes it."""


@dataclass(frozen=True, eq=False)
class Target:
    """A fallback: a model, optionally on another client and with some parameters changed."""

    model: str
    client: Any = field(default=None, kw_only=True, repr=False)
    params: Mapping[str, Any] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model.strip():
            raise ValueError(f"A fallback needs a model's name, not {self.model!r}.")
        object.__setattr__(self, "model", str.__str__(self.model))
        if getattr(getattr(self.client, "__dict__", {}).get("_resilience"), "setups", None):
            raise ValueError(
                "Give Target a plain client. It goes through the stack that lists it, and the "
                "stack that wrapped this one would not see its calls."
            )
        if self.params is not None and not isinstance(self.params, Mapping):
            raise TypeError("Target's params must be a mapping, such as {'temperature': 0}.")


class Route:
    """The way to one endpoint, with one credential, through one client library."""

    format: Format
    provider = ""
    """Who really serves the endpoint; empty if unknown, and the model's name then decides."""
    endpoint = ""
    """Names the server in keys, labels and records, so it must hold no secret."""
    credential = ""
    """The key's `fingerprint`; empty if unknown."""
    retries = 0
    """The client's own retry setting, which a stack with no `Retry` takes over."""
    priced = True
    """False for an endpoint that costs money by some measure that we cannot price."""
    user_code = False
    """True when the attempt is a user's function, in which we look for requests."""

    def send(self, call: "Call") -> Any:
        """Send `call.request` to `call.model` once. For an async call, give an awaitable."""
        raise NotImplementedError

    def read(self, call: "Call", reply: Any) -> Reading:
        return self.format.read(reply)

    def parsed(self, reply: Any) -> Any:
        """The reply as a layer should judge it, where the caller asked for the raw response."""
        return reply

    def source(self, call: "Call", reply: Any) -> Source | None:
        """How to read and close the reply, if it is a stream."""
        return None

    def present(self, call: "Call", reply: Any, stream: "Stream") -> Any:
        """What the caller gets in place of a streamed reply."""
        return stream

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        """Understand an exception, or the error object in a reply with status 200."""
        raise NotImplementedError

    def retarget(self, call: "Call", target: Target) -> "Call":
        """The same call for a fallback, or `UnsuitableTargetError` if its meaning would change."""
        if target.client is not None:
            raise UnsuitableTargetError("this client cannot hand a request to another client")
        return call.replace(model=target.model, request={**call.request, **(target.params or {})})

    def prepare(self, target: Target) -> None:
        """Load whatever a fallback will need, so that it is not first loaded in an outage."""

    def dump(self, call: "Call", reply: Any) -> Any:
        """A whole reply as JSON-ready values, or None if `load` could not rebuild it."""
        return None

    def load(self, call: "Call", dumped: Any) -> Any:
        """The reply that `dump` took, in the client's own types."""
        raise NotImplementedError

    def circumstances(self, call: Any) -> Any:
        """All else that shapes a reply or says whose it is, for a cache's key. None if unknown."""
        return None

    def dump_chunk(self, call: Any, chunk: Any) -> Any:
        """A chunk as JSON-ready values, or None if `load_stream` could not rebuild it."""
        return None

    def load_stream(self, call: Any, dumped: list[Any]) -> tuple[Any, list[Any]]:
        """An empty stream of the client's own type, and the chunks that `dump_chunk` took."""
        raise NotImplementedError


@lru_cache(maxsize=1024)
def fingerprint(secret: str) -> str:
    """Tells credentials apart without revealing them."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:16]
