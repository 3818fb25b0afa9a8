"""What went wrong with an attempt, and the one table of what is done about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from resilience.core.format import Reading

FallbackReason = Literal[
    "price_limit", "quality_fail", "rate_limit", "timeout", "safety", "error", "other"
]


class Treatment(NamedTuple):
    reason: FallbackReason
    retry: bool = False
    fall_back: bool = False
    breaker: bool = False
    """Counts against the model's breaker."""
    pause: bool = False
    """Pauses the model for all who use the same credential."""


TREATMENTS = {
    # The provider's failures.
    "server": Treatment("error", retry=True, fall_back=True, breaker=True),
    "connection": Treatment("error", retry=True, fall_back=True, breaker=True),
    "timeout": Treatment("timeout", retry=True, fall_back=True, breaker=True),
    "conflict": Treatment("error", retry=True, fall_back=True),
    "rate_limit": Treatment("rate_limit", retry=True, fall_back=True),
    "too_large": Treatment("rate_limit", fall_back=True),  # one request is above the token rate
    "quota": Treatment("rate_limit", fall_back=True),
    "daily_quota": Treatment("rate_limit", fall_back=True, pause=True),
    "billing": Treatment("price_limit", fall_back=True, pause=True),
    "auth": Treatment("error", fall_back=True, pause=True),
    "not_found": Treatment("error", fall_back=True),
    "context_length": Treatment("other", fall_back=True),
    "content_filter": Treatment("safety"),
    # The caller's own doing.
    "invalid": Treatment("error"),
    "parse": Treatment("error"),
    "cancelled": Treatment("other"),
    # Only a layer outside the deadline that ran out has time left to act on it.
    "deadline": Treatment("timeout", retry=True, fall_back=True),
    # Our own decisions.
    "refused_budget": Treatment("price_limit", fall_back=True),
    "refused_rate_limit": Treatment("rate_limit", fall_back=True),
    "refused_breaker": Treatment("error", fall_back=True),
    "refused_unsuitable": Treatment("other", fall_back=True),
    "refused_price": Treatment("price_limit"),
    "refused_store": Treatment("other"),
    "capped": Treatment("price_limit"),
}


@dataclass(slots=True)
class Failure:
    """An error, understood. It has none of the provider's text, which may quote keys or prompts."""

    kind: str
    """A key of `TREATMENTS`."""
    status: int | None = None
    code: str | None = None
    retry_after: float | None = None
    request_id: str | None = None
    maybe_billed: bool = False
    """The request left and its outcome is unknown."""
    reading: Reading | None = None
    """The reply that was billed before the error, such as one that then failed to parse."""
    should_retry: bool | None = None
    """The provider's own word, which overrides the table."""
    requests: int = 1
    """How many requests this stands for, where an SDK's retries could not be turned off."""

    @property
    def treatment(self) -> Treatment:
        return TREATMENTS[self.kind]


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then those that it was raised from."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
