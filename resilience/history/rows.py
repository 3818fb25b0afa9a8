"""The stored form of records.

What reports filter and sum by has a column. The rest of a record, attempts included, is a JSON
array in `data`, in the order of the field lists here: so add to those lists at the end only. What
may be private (metadata, requests, replies, an event's data) is a row in `details`, and goes first.
"""

from operator import attrgetter
from typing import Any

from pydantic_core import to_json

from budgets.money import NANO
from budgets.usage import Usage
from resilience.core.events import Event, Notice
from resilience.core.records import CallRecord, RunRecord, Span
from resilience.history.options import History
from resilience.history.plain import column_text, plain
from resilience.history.redaction import Redactor

Row = tuple[Any, ...]

CALLS, EVENTS, DETAILS, SHARES = (
    f"resilience_{name}" for name in ("calls", "events", "details", "shares")
)
COLUMNS = {
    CALLS: (
        *("id", "namespace", "started", "status", "agent", "version", "tenant", "model"),
        *("streaming", "duration_ms", "first_token_ms", "input_tokens", "output_tokens"),
        *("cached_tokens", "nanos", "attos", "marks", "root_id", "data"),
    ),
    EVENTS: (
        *("id", "namespace", "started", "status", "kind", "name", "run_id", "duration_ms"),
        *("agent", "version", "tenant", "marks", "root_id", "data"),
    ),
    DETAILS: ("id", "namespace", "started", "data"),
    # What a call spent on models other than the one in its `model` column.
    SHARES: ("id", "attempt", "model", "input_tokens", "output_tokens", "nanos", "attos"),
}

# The bits of `marks`.
ESTIMATED, UNPRICED, CACHE_HIT, FALLBACK, RETRIED, HAD_DETAILS = 1, 2, 4, 8, 16, 32

SPAN_FIELDS = ("started", "labels", "parent_id", "depth", "error_class", "error_kind", "error")
CALL_FIELDS = (
    *SPAN_FIELDS,
    *("model", "chosen_model", "fallback_reason", "finish_reason", "tool_calls", "parameters"),
    "operation",
)
ATTEMPT_FIELDS = (
    *("model", "provider", "endpoint", "started", "duration_ms", "wait_ms", "response_model"),
    *("time_to_first_token_ms", "held_attos", "cost_attos", "cost_estimated", "outcome_unknown"),
    *("finish_reason", "tool_calls", "http_status", "request_id", "short_circuited_by"),
    *("error_class", "error_kind", "error", "degraded", "rate_limit_wait_ms"),
)

MAX_DATA = 100_000
"""The most bytes stored of one record's metadata, and of one event's data."""
_MOST_ATTOS = 10**24
"""Sums of the cost columns must fit in 64 bits. `data` has the cost whatever its size."""

_span_fields = attrgetter(*SPAN_FIELDS)
_call_fields = attrgetter(*CALL_FIELDS)
_attempt_fields = attrgetter(*ATTEMPT_FIELDS)
_usage_fields = attrgetter(*Usage.__slots__)
_COMMON_USAGE = 7
_USUAL_REST = _usage_fields(Usage())[_COMMON_USAGE:]


class Batch:
    """Rows for one transaction."""

    def __init__(self) -> None:
        self.rows: dict[str, list[Row]] = {table: [] for table in COLUMNS}
        self.count = 0
        self.size = 0
        """The bytes of its JSON."""


class Encoder:
    def __init__(self, namespace: str, options: History) -> None:
        self._namespace = column_text(namespace)
        self._options = options
        self._redactor = Redactor(options)

    def add(self, item: Span | Notice, batch: Batch) -> None:
        if isinstance(item, CallRecord):
            table, row = CALLS, self.call(item, batch)
        else:
            table, row = EVENTS, self.event(item, batch)
        batch.rows[table].append(row)
        batch.count += 1
        batch.size += len(row[-1])

    def call(self, call: CallRecord, batch: Batch) -> Row:
        model = call.chosen_model or call.model
        marks = inputs = outputs = cached = attos = sent = 0
        attempts: list[Row] = []
        for attempt in call.attempts:
            cost, usage = attempt.cost_attos, attempt.usage
            if cost is None:
                marks |= UNPRICED
            spent = cost[0] + cost[1] if cost else 0
            attos += spent
            if attempt.cost_estimated:
                marks |= ESTIMATED
            if attempt.short_circuited_by is None:
                sent += 1
            used: Any = None
            if usage is not None:
                used = _usage_fields(usage)
                inputs += used[0]
                outputs += used[1]
                cached += used[2]
                if attempt.model != model:
                    share = (column_text(attempt.model), *used[:2], *_money(spent))
                    batch.rows[SHARES].append((call.id, len(attempts), *share))
                usual = used[_COMMON_USAGE:] == _USUAL_REST and used[5] is None
                used = used[:_COMMON_USAGE] if usual else usage.to_dict()
            attempts.append((used, _attempt_fields(attempt)))
        if sent > 1:
            marks |= RETRIED
        if call.used_fallback:
            marks |= FALLBACK
        if call.cache_hit:
            marks |= CACHE_HIT
        started = round(call.started * 1e6)
        if call.metadata or call.content is not None:
            marks |= self._add_details(call, started, self._content(call), batch)
        label = call.labels.get
        nanos, attos = _money(attos)
        return (
            call.id,
            self._namespace,
            started,
            call.status,
            column_text(label("agent", "")),
            column_text(label("version", "")),
            column_text(label("tenant", "")),
            column_text(model),
            1 if call.streaming else 0,  # sqlite3 binds an int several times as fast as a bool
            call.duration_ms,
            call.time_to_first_token_ms,
            inputs,
            outputs,
            cached,
            nanos,
            attos,
            marks,
            call.root_id if call.depth else "",
            _json((_call_fields(call), attempts)),
        )

    def event(self, item: Span | Notice, batch: Batch) -> Row:
        assert isinstance(item, RunRecord | Event | Notice)
        event = Event.of(item, self._namespace)
        started, run_id = round(event.started * 1e6), ""
        data = self._redactor.clean(plain(event.data, MAX_DATA))
        figures, private = ({}, {"data": data} if data else {})
        if isinstance(item, Notice):
            figures, private = data, {}
        elif isinstance(item, RunRecord):
            run_id = "" if item.run_id == item.id else column_text(item.run_id)
            figures = {"max_cost": item.to_dict()["max_cost"]}
        marks = self._add_details(event, started, private, batch)
        return (
            *(event.id, self._namespace, started, event.status, column_text(event.kind)),
            *(column_text(event.name), run_id, event.duration_ms),
            *(column_text(event.labels.get(name, "")) for name in ("agent", "version", "tenant")),
            *(marks, event.root_id if event.depth else "", _json((_span_fields(event), figures))),
        )

    def _content(self, call: CallRecord) -> dict[str, Any]:
        content, clean = call.content, self._redactor.clean
        kept: dict[str, Any] = {}
        if content is None or call.status == "running":
            return kept
        if self._options.prompts and content.route:
            request = kept["request"] = clean(content.request)
            redacted = "parts of its request were redacted" if request != content.request else None
            kept["incomplete"] = content.incomplete or redacted
            kept["sent"] = content.route, content.format, content.endpoint
        reply = "".join(content.streamed) or content.reply
        if self._options.replies and reply is not None:
            kept["reply"] = clean(reply)
        return kept

    def _add_details(self, span: Span, started: int, details: dict[str, Any], batch: Batch) -> int:
        if span.metadata:
            details["metadata"] = self._redactor.clean(plain(span.metadata, MAX_DATA))
        if not details or span.status == "running":
            return 0
        data = _json(details)
        batch.rows[DETAILS].append((span.id, self._namespace, started, data))
        batch.size += len(data)
        return HAD_DETAILS


def _money(attos: int) -> tuple[int, int]:
    """Whole nano-dollars, and the attodollars left over: exact, and each can be summed in SQL."""
    return divmod(min(_MOST_ATTOS, attos), NANO)


def _json(value: Any) -> str:
    try:
        return to_json(value, inf_nan_mode="null").decode()
    except ValueError:  # a lone surrogate, or an odd kind of mapping
        return to_json(plain(value, 10**9)).decode()
