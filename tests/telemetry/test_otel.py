import asyncio

import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from resilience import Fallback, OpenTelemetrySink, Retry, context, last_call
from resilience.testing import Reply
from tests.telemetry.scrapes import chat


class Traced:
    def __init__(self, make_stack, provider):
        self._exporter = InMemorySpanExporter()
        tracing = TracerProvider(shutdown_on_exit=False)
        tracing.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.own_span = tracing.get_tracer("app").start_as_current_span
        self.sink = OpenTelemetrySink(tracing)
        self.stack = make_stack(Fallback("gpt-4o-mini"), Retry(attempts=1), sinks=[self.sink])
        self.client = self.stack.wrap(provider.openai())

    def spans(self):
        self.stack.flush()
        spans = self._exporter.get_finished_spans()
        assert len(spans) == len({span.name for span in spans})
        return {span.name: span for span in spans}

    def parents(self):
        spans = self.spans()
        names = {span.context.span_id: name for name, span in spans.items()}
        return {name: span.parent and names[span.parent.span_id] for name, span in spans.items()}


@pytest.fixture
def traced(make_local_stack, provider):
    return Traced(make_local_stack, provider)


def test_a_call_follows_the_conventions(traced, provider):
    provider.script(Reply(input_tokens=30, cached_tokens=20, model="gpt-4o-2024-08-06"))
    with context(tenant="acme"):
        chat(traced.client)

    (span,) = traced.spans().values()
    assert (span.name, span.kind, span.parent) == ("chat gpt-4o", SpanKind.CLIENT, None)
    assert dict(span.attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.model", "gpt-4o"),
        ("gen_ai.response.model", "gpt-4o-2024-08-06"),
        ("gen_ai.response.finish_reasons", ("stop",)),
        ("gen_ai.provider.name", "openai"),
        ("gen_ai.usage.input_tokens", 30),
        ("gen_ai.usage.cache_read.input_tokens", 20),
        ("resilience.label.tenant", "acme"),
        ("resilience.cost_usd", float(last_call().total_cost)),
    }
    known = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {name for name in span.attributes if name.startswith("gen_ai.")} <= known
    assert span.start_time / 1e9 == pytest.approx(last_call().started, abs=1e-5)
    assert (span.end_time - span.start_time) / 1e6 == pytest.approx(last_call().duration_ms)


def test_the_tree_joins_the_applications_trace(traced, provider):
    stack, client = traced.stack, traced.client
    provider.script("gpt-4o", Reply(status=503))
    with traced.own_span("request"), stack.run("job"):
        with stack.span("delegation", "writer"), stack.span("tool", "search"):
            chat(client)
        with traced.own_span("retrieve"):
            client.embeddings.create(model="text-embedding-3-small", input="cats")
        stack.emit("state", "done")

    assert traced.parents() == {
        "request": None,
        "invoke_workflow job": "request",
        "invoke_agent writer": "invoke_workflow job",
        "execute_tool search": "invoke_agent writer",
        "chat gpt-4o": "execute_tool search",
        "attempt gpt-4o": "chat gpt-4o",
        "attempt gpt-4o-mini": "chat gpt-4o",
        "retrieve": "request",
        "embeddings text-embedding-3-small": "retrieve",
        "state done": "invoke_workflow job",
    }
    spans = traced.spans()
    assert len({span.context.trace_id for span in spans.values()}) == 1
    assert spans["attempt gpt-4o"].status.status_code == StatusCode.ERROR
    assert spans["chat gpt-4o"].status.status_code == StatusCode.UNSET


def test_a_failed_call(traced, provider):
    provider.script(Reply(status=400))
    with pytest.raises(openai.BadRequestError):
        chat(traced.client)
    span = traced.spans()["chat gpt-4o"]
    assert span.status.status_code == StatusCode.ERROR
    assert span.attributes["error.type"] == "BadRequestError"


async def test_what_outlives_its_run_stays_in_it(traced):
    async def later():
        chat(traced.client, "gpt-4.1")

    with traced.stack.run("job"):
        stream = chat(traced.client, stream=True)
        task = asyncio.create_task(later())
    await task
    with traced.own_span("reader"):
        list(stream)

    parents = traced.parents()
    assert parents["chat gpt-4o"] == parents["chat gpt-4.1"] == "invoke_workflow job"
    assert traced.spans()["chat gpt-4o"].attributes["gen_ai.response.time_to_first_chunk"] > 0


def test_a_function_around_a_request_adds_no_span(traced, provider):
    traced.stack(lambda: chat(provider.openai()))()
    assert traced.parents() == {"chat gpt-4o": None}


def test_nested_stacks_that_share_the_sink_make_one_span(traced, make_local_stack, provider):
    inner = make_local_stack(sinks=[traced.sink])
    with traced.stack.run("job"):
        chat(inner.wrap(provider.openai()))
        inner.flush()
    assert traced.parents() == {"invoke_workflow job": None, "chat gpt-4o": "invoke_workflow job"}
