"""OpenTelemetry spans, by its conventions for generative AI."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from resilience.core.events import Event
from resilience.core.process import renew_after_fork
from resilience.core.records import AttemptRecord, CallRecord, Record, Span
from resilience.telemetry.lanes import MAX_QUEUED, Begun, Discarded, Tracer
from resilience.telemetry.own_events import snapshot

_KEEP_ENDED = 2_000
"""Ended spans that are remembered, for a task that outlives the block that started it."""

_OPERATIONS = {
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "delegation": ("invoke_agent", "gen_ai.agent.name"),
    "run": ("invoke_workflow", "gen_ai.workflow.name"),
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "aws": "aws.bedrock",
    "bedrock": "aws.bedrock",
    "google": "gcp.gen_ai",
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}


@dataclass(slots=True)
class _Node:
    span: Any
    around: Any
    """The context of the application's own span that was current when this began."""


class OpenTelemetrySink(Tracer):
    """Makes a span of each call, run and event, under the span that was current when it began."""

    def __init__(self, tracer_provider: Any = None) -> None:
        try:
            from opentelemetry import trace
        except ImportError:
            raise ImportError(
                "OpenTelemetrySink needs an extra: pip install 'llm-resilience[otel]'"
            ) from None
        self._trace = trace
        self._tracer = trace.get_tracer("resilience", tracer_provider=tracer_provider)
        self._open: OrderedDict[str, _Node] = OrderedDict()
        self._ended: OrderedDict[str, _Node] = OrderedDict()
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()  # Several stacks may share this sink.

    def begin(self, begun: Begun) -> None:
        record, context = begun
        around = context.copy().run(self._trace.get_current_span)
        with self._lock:
            if record.id not in self._open and record.id not in self._ended:
                _remember(self._open, record.id, self._start(record, around), MAX_QUEUED)

    def discard(self, discarded: Discarded) -> None:
        with self._lock:
            self._open.pop(discarded.record.id, None)  # A span that never ends is never exported.

    def emit(self, event: Event) -> None:
        record = event.record or event
        with self._lock:
            if event.id in self._ended:
                return
            node = self._open.pop(event.id, None) or self._start(record, self._trace.INVALID_SPAN)
            _remember(self._ended, event.id, node, _KEEP_ENDED)
        attributes = {"resilience.namespace": event.namespace, "resilience.id": event.id}
        attributes |= {f"resilience.label.{k}": v for k, v in event.labels.items()}
        attributes |= {
            f"resilience.data.{k}": _attribute(v) for k, v in snapshot(event.data).items()
        }
        _set(node.span, attributes | {"resilience.depth": event.depth})
        if isinstance(record, CallRecord):
            _set(node.span, _of_call(record))
            for attempt in record.attempts if len(record.attempts) > 1 else ():
                span = self._span(f"attempt {attempt.model}", attempt, node.span, "INTERNAL")
                _set(span, _of_attempt(attempt))
                self._finish(span, attempt)
        self._finish(node.span, record)

    def _start(self, record: Span, around: Any) -> _Node:
        parent, context = around, around.get_span_context()
        ours = self._open.get(record.parent_id or "") or self._ended.get(record.parent_id or "")
        # The nearer of the two: the application's span wins only if it began inside ours.
        if ours is not None and (context == ours.around or not context.is_valid):
            parent = ours.span
        if isinstance(record, CallRecord):
            name = f"{record.operation} {record.model}".strip()
            return _Node(self._span(name, record, parent, "CLIENT"), context)
        event = Event.of(record, "")  # type: ignore[arg-type]
        operation, key = _OPERATIONS.get(event.kind, (event.kind, None))
        span = self._span(f"{operation} {event.name}".strip(), record, parent, "INTERNAL")
        _set(span, {"gen_ai.operation.name": operation, key: event.name} if key else {})
        return _Node(span, context)

    def _span(self, name: str, record: Record, parent: Any, kind: str) -> Any:
        context, start = self._trace.set_span_in_context(parent), int(record.started * 1e9)
        return self._tracer.start_span(name, context, self._trace.SpanKind[kind], start_time=start)

    def _finish(self, span: Any, record: Record) -> None:
        if record.error_class is not None:
            span.set_attribute("error.type", record.error_class)
            span.set_status(self._trace.StatusCode.ERROR, record.error)
        _end(span, record)


def _end(span: Any, record: Record) -> None:
    span.end(int(record.started * 1e9) + max(int(record.duration_ms * 1e6), 0))


def _remember(nodes: OrderedDict[str, _Node], name: str, node: _Node, most: int) -> None:
    nodes[name] = node
    if len(nodes) > most:
        nodes.popitem(last=False)


def _set(span: Any, attributes: dict[str, Any]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})


def _attribute(value: object) -> Any:
    return value if isinstance(value, str | int | float | None) else json.dumps(value)


def _of_call(call: CallRecord) -> dict[str, Any]:
    cost, waited = call.total_cost, call.time_to_first_token_ms
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": call.operation,
        "gen_ai.request.model": call.model or None,
        "gen_ai.request.stream": call.streaming or None,
        "gen_ai.response.finish_reasons": call.finish_reason and [call.finish_reason],
        "gen_ai.response.time_to_first_chunk": None if waited is None else waited / 1000,
        "gen_ai.agent.name": call.labels.get("agent"),
        "resilience.cost_usd": None if cost is None else float(cost),
        "resilience.cost_estimated": call.cost_estimated,
        "resilience.attempts": len(call.attempts),
        "resilience.fallback_reason": call.fallback_reason,
        "resilience.cache_hit": call.cache_hit,
    }
    if call.attempts:
        last = call.attempts[-1]
        attributes["gen_ai.provider.name"] = _PROVIDERS.get(last.provider, last.provider)
        attributes["gen_ai.response.model"] = last.response_model or call.chosen_model
        attributes["resilience.endpoint"] = last.endpoint
    used = [each.usage for each in call.attempts if each.usage is not None]
    for name, field in _USAGE.items() if used else ():
        attributes[f"gen_ai.usage.{name}"] = sum(getattr(each, field) for each in used)
    return attributes


def _of_attempt(attempt: AttemptRecord) -> dict[str, Any]:
    """None of these is a `gen_ai` attribute, or a backend would count the tokens twice."""
    return {
        "resilience.model": attempt.model,
        "resilience.endpoint": attempt.endpoint,
        "resilience.wait_ms": attempt.wait_ms,
        "resilience.cost_usd": None if attempt.cost is None else float(attempt.cost),
        "resilience.refused_by": attempt.short_circuited_by,
        "resilience.request_id": attempt.request_id,
        "http.response.status_code": attempt.http_status,
    }


_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read.input_tokens": "cached_tokens",
    "cache_creation.input_tokens": "cache_write_tokens",
    "reasoning.output_tokens": "reasoning_tokens",
}
