"""What happened in a call, an attempt and a run. Records hold no prompt, reply or key."""

import itertools
import os
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, ClassVar, Literal

from budgets.money import from_attos, show
from budgets.usage import Usage
from resilience.core.failure import FallbackReason
from resilience.core.format import FinishReason

Status = Literal["running", "success", "error", "timeout"]

_ids = itertools.count()


def _seed_ids() -> None:
    global _ids
    _ids = itertools.count(int.from_bytes(os.urandom(12)) << 32)


def new_id() -> str:
    """32 hex digits: a random start for each process, then a count."""
    return next(_ids).to_bytes(16).hex()


_seed_ids()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_seed_ids)


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return dict(value)
    return value.to_dict() if hasattr(value, "to_dict") else value


class Record:
    """Defaults live on the classes and figures are worked out on demand, so records are cheap."""

    FIELDS: ClassVar[tuple[str, ...]]

    started: float
    """Seconds since the epoch."""
    duration_ms: float = 0.0
    error_class: str | None = None
    error_kind: str | None = None
    error: str | None = None
    """A short description in our own words."""

    @property
    def started_at(self) -> datetime:
        return datetime.fromtimestamp(self.started, UTC)

    @property
    def ended_at(self) -> datetime:
        return datetime.fromtimestamp(self.started + self.duration_ms / 1000, UTC)

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON-ready values. Money is a decimal string, so that it stays exact."""
        shared = ("started_at", "ended_at", "duration_ms", "error_class", "error_kind", "error")
        return {name: _plain(getattr(self, name)) for name in self.FIELDS + shared}


class AttemptRecord(Record):
    """One request to a provider, or one that a gate stopped."""

    FIELDS = (
        *("model", "response_model", "provider", "endpoint", "wait_ms", "time_to_first_token_ms"),
        *("usage", "held", "cost", "cost_estimated", "unconfirmed", "finish_reason", "tool_calls"),
        *("http_status", "request_id", "short_circuited", "short_circuited_by", "degraded"),
    )

    response_model: str | None = None
    wait_ms: float = 0.0
    """Backoff and queueing before the attempt."""
    rate_limit_wait_ms: float = 0.0
    """The part of `wait_ms` spent queueing at a rate limit."""
    time_to_first_token_ms: float | None = None
    usage: Usage | None = None
    held_attos: int = 0
    cost_attos: tuple[int, int] | None = (0, 0)
    """The input and output cost; None if the model has no price."""
    cost_estimated: bool = False
    outcome_unknown: bool = False
    degraded: bool = False
    """Local state admitted it, because the store was away."""
    finish_reason: FinishReason | None = None
    tool_calls: tuple[str, ...] = ()
    http_status: int | None = None
    request_id: str | None = None
    short_circuited_by: str | None = None
    """"budget", "rate_limit", "breaker", "price", "store" or "unsuitable"."""

    def __init__(self, model: str, provider: str, endpoint: str, started: float) -> None:
        self.model = model
        self.provider = provider
        self.endpoint = endpoint
        self.started = started

    @property
    def short_circuited(self) -> bool:
        return self.short_circuited_by is not None

    @property
    def succeeded(self) -> bool:
        return self.error_class is None

    @property
    def held(self) -> Decimal:
        return from_attos(self.held_attos)

    @property
    def cost(self) -> Decimal | None:
        return None if self.cost_attos is None else from_attos(sum(self.cost_attos))

    @property
    def unconfirmed(self) -> Decimal:
        """What the provider may yet bill beyond `cost`."""
        rest = self.held_attos - sum(self.cost_attos or ())
        return from_attos(max(rest, 0) if self.outcome_unknown else 0)

    def __repr__(self) -> str:
        cost = "unknown cost" if self.cost is None else show(self.cost)
        estimated = " (estimated)" if self.cost_estimated else ""
        outcome = self.error or "ok"
        return f"<{self.model}: {outcome}, {self.duration_ms:.0f} ms, {cost}{estimated}>"


class Span(Record):
    """A call or a run: a node in a trace."""

    id: str
    labels: Mapping[str, str]
    status: Status = "running"
    parent_id: str | None = None
    root_id: str
    depth: int = 0
    metadata: Mapping[str, Any] | None = None

    def nest_in(self, parent: "Span") -> None:
        self.parent_id, self.root_id, self.depth = parent.id, parent.root_id, parent.depth + 1


class CallRecord(Span):
    """One call, with all its attempts."""

    FIELDS = (
        *("id", "status", "model", "chosen_model", "used_fallback", "fallback_reason", "streaming"),
        *("input_tokens", "output_tokens", "cached_tokens", "total_tokens", "input_cost"),
        *("output_cost", "total_cost", "cost_estimated", "finish_reason", "tool_calls"),
        *("time_to_first_token_ms", "cache_hit", "labels", "metadata", "parent_id", "root_id"),
        *("depth", "parameters", "attempts"),
    )

    operation: Literal["chat", "embeddings"] = "chat"
    chosen_model: str | None = None
    """The model that answered."""
    used_fallback: bool = False
    fallback_reason: FallbackReason | None = None
    streaming: bool = False
    cache_hit: bool = False
    finish_reason: FinishReason | None = None
    tool_calls: tuple[str, ...] = ()
    time_to_first_token_ms: float | None = None
    parameters: Mapping[str, Any] | None = None
    """Settings such as the temperature and the output cap, noted while history is on."""
    content: Any = None
    """Where the history, if asked to store them, collects the request and the reply."""

    def __init__(self, model: str, labels: Mapping[str, str], started: float) -> None:
        self.id = self.root_id = new_id()
        self.model = model
        self.labels = labels
        self.started = started
        self.attempts: list[AttemptRecord] = []

    def _tokens(self, name: str) -> int:
        return sum(getattr(each.usage, name) for each in self.attempts if each.usage is not None)

    def _cost(self, first: int, last: int) -> Decimal | None:
        attos = 0
        for attempt in self.attempts:
            if attempt.cost_attos is None:
                return None
            attos += sum(attempt.cost_attos[first:last])
        return from_attos(attos)

    @property
    def input_tokens(self) -> int:
        return self._tokens("input_tokens")

    @property
    def output_tokens(self) -> int:
        return self._tokens("output_tokens")

    @property
    def cached_tokens(self) -> int:
        return self._tokens("cached_tokens")

    @property
    def total_tokens(self) -> int:
        return self._tokens("total_tokens")

    @property
    def input_cost(self) -> Decimal | None:
        return self._cost(0, 1)

    @property
    def output_cost(self) -> Decimal | None:
        return self._cost(1, 2)

    @property
    def total_cost(self) -> Decimal | None:
        """The sum over all attempts; None if the cost of any is unknown."""
        return self._cost(0, 2)

    @property
    def cost_estimated(self) -> bool:
        return any(attempt.cost_estimated for attempt in self.attempts)

    @property
    def successful_attempt(self) -> AttemptRecord | None:
        """The attempt that answered."""
        answered = reversed(self.attempts if self.status == "success" else ())
        return next((each for each in answered if each.succeeded), None)

    @property
    def failed_attempts(self) -> list[AttemptRecord]:
        """Those that were sent, and failed."""
        return [each for each in self.attempts if not (each.succeeded or each.short_circuited)]

    @property
    def short_circuited_attempts(self) -> list[AttemptRecord]:
        return [each for each in self.attempts if each.short_circuited]

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def content_filtered(self) -> bool:
        return "content_filter" in (self.finish_reason, self.error_kind)

    @property
    def rate_limited(self) -> bool:
        """Whether any attempt met a rate limit, the provider's or ours."""
        kinds = ("rate_limit", "too_large", "refused_rate_limit")
        return any(each.error_kind in kinds for each in self.attempts)

    @property
    def tokens_per_second(self) -> float | None:
        """Output tokens over the whole time of the attempt that answered."""
        attempt = self.successful_attempt
        if attempt is None or attempt.usage is None or attempt.duration_ms <= 0:
            return None
        return attempt.usage.output_tokens * 1000 / attempt.duration_ms

    def __repr__(self) -> str:
        return f"<CallRecord {self.id} {self.model} {self.status} {self.attempts}>"


class RunRecord(Span):
    """One `stack.run` block."""

    FIELDS = (
        *("id", "run_id", "name", "status", "max_cost", "labels", "metadata", "parent_id"),
        *("root_id", "depth"),
    )

    run_id: str
    """The id by which workers share the run's ceiling."""

    def __init__(
        self, name: str, labels: Mapping[str, str], max_cost: Decimal | None, started: float
    ) -> None:
        self.id = self.root_id = new_id()
        self.name = name
        self.labels = labels
        self.max_cost = max_cost
        self.started = started


latest_call: ContextVar[CallRecord | None] = ContextVar("resilience_latest_call", default=None)


def last_call() -> CallRecord | None:
    """The record of this thread's or task's latest call, whether or not it succeeded."""
    return latest_call.get()
