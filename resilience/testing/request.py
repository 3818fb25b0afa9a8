"""What the fake provider remembers of a request."""

from dataclasses import dataclass, field
from typing import Any

from budgets.usage import Usage


@dataclass(slots=True, kw_only=True)
class Request:
    """One HTTP request, as it arrived."""

    method: str
    path: str
    query: str
    headers: dict[str, str] = field(repr=False)
    """Names are in lower case."""
    body: Any = field(repr=False)
    """Parsed when it is JSON, else the bytes."""
    time: float
    """Of arrival, by `time.monotonic()`."""
    model: str | None = None
    stream: bool = False
    billed: bool = False
    """Whether a provider would charge for it: the model ran, even if nobody read its reply."""
    usage: Usage | None = None
    """What was billed. Unknown for a raw `Reply(body=...)` or a raw usage object."""
