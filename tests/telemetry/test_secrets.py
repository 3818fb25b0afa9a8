"""Canaries in keys, URLs, prompts and replies reach nothing that observes."""

import json
import logging

import openai
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from resilience import (
    Breaker,
    Budget,
    Callback,
    JsonLinesSink,
    LoggingSink,
    OpenTelemetrySink,
    ResilienceError,
    Retry,
)
from resilience.testing import Reply
from tests.telemetry.scrapes import Scrape

KEY, CONTENT = "sk-canary-key", "canary-content"


def test_no_canary_is_observed(make_stack, provider, namespace, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "resilience")
    records, alerts, errors = [], [], []
    exporter, tracing = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    path = tmp_path / "events.jsonl"
    stack = make_stack(
        Retry(attempts=1),
        Breaker(errors=1),
        Budget(total=2, unit="calls", enforcement="soft", warn_at=0.5),
        Budget(total=0, only={"model": "gpt-4.1"}),
        namespace=namespace,
        history=f"sqlite:///{tmp_path}/history.db",
        sinks=[records.append, JsonLinesSink(path), LoggingSink(), OpenTelemetrySink(tracing)],
        alerts=[Callback(alerts.append, cost_above=0, duration_above=1e-6)],
    )
    client = stack.wrap(
        openai.OpenAI(
            api_key=KEY,
            base_url=provider.openai_url.replace("//", f"//user:{KEY}@"),
            default_query={"key": KEY},
            default_headers={"X-Key": KEY},
        )
    )
    quoting = {"error_message": f"Bad key {KEY} for {CONTENT}"}
    provider.script("gpt-4o", Reply(text=CONTENT), Reply(status=503, **quoting))
    provider.script("gpt-4o-mini", Reply(status=401, **quoting))
    for model in ("gpt-4o", "gpt-4o", "gpt-4o", "gpt-4o-mini", "gpt-4o-mini", "gpt-4.1"):
        try:
            messages = [{"role": "user", "content": CONTENT}]
            client.chat.completions.create(model=model, messages=messages)
        except (ResilienceError, openai.APIError) as error:
            # The provider's own exception is passed on as it is, with our note.
            errors += [str(error)] if isinstance(error, ResilienceError) else error.__notes__
    stack.breakers.close("gpt-4o")
    stack.flush()

    assert {each.kind for alert in alerts for each in alert.alerts or [alert]} >= {
        *("budget_warning", "budget_soft_limit", "budget_hard_limit", "breaker_opened"),
        *("breaker_closed", "provider_failure", "expensive_call", "slow_call"),
    }
    observed = {
        "metrics": Scrape(namespace).text,
        "records": repr(records) + json.dumps([each.to_dict() for each in records]),
        "alerts": repr(alerts) + json.dumps([each.to_dict() for each in alerts]),
        "errors": "".join(errors),
        "spans": "".join(span.to_json() for span in exporter.get_finished_spans()),
        "log": "".join(repr(vars(r)) for r in caplog.records if r.name.startswith("resilience")),
        "lines": path.read_text(),
        "history": "".join(str(each.read_bytes()) for each in tmp_path.glob("history.db*")),
    }
    for where, text in observed.items():
        assert "gpt-4o" in text, where
        assert "canary" not in text, where
