from dataclasses import replace
from statistics import median

import pytest
from genai_prices import extract_usage

from budgets.prices import max_output
from resilience.clients.formats.detect import ANY, read_any
from resilience.engine.holds import ALLOWANCE, UNKNOWN_MAX_OUTPUT
from tests.clients.formats.replay import FORMATS, answered, client_for
from tests.shared import recordings

each_api = pytest.mark.parametrize("api", FORMATS)

EXTRACTORS = {
    "anthropic": ("anthropic", "default"),
    "bedrock": ("aws", "default"),
    "gemini": ("google", "default"),
    "openai-chat": ("openai", "chat"),
    "openai-compatible": ("openai", "chat"),
    "openai-embeddings": ("openai", "embeddings"),
    "openai-responses": ("openai", "responses"),
}


def stated_counts(exchange):
    """What genai-prices reads from the reply's last word on usage, or None if it has none."""
    key = "usageMetadata" if exchange.api == "gemini" else "usage"
    stated = {}
    for event in exchange.as_json() if exchange.streamed else [exchange.as_json()]:
        for holder in (event, *map(event.get, ("message", "response", "x_groq"))):
            stated |= (holder or {}).get(key) or {}
    if not stated:
        return None
    provider, flavor = EXTRACTORS[exchange.api]
    usage = extract_usage({key: stated}, provider_id=provider, api_flavor=flavor).usage
    cached = usage.reported_value("cache_read_tokens") or stated.get("num_cached_tokens", 0)
    names = ("input_tokens", "output_tokens", "cache_write_tokens", "output_reasoning_tokens")
    return (cached, *map(usage.reported_value, names))


def counts(usage):
    return usage and (
        usage.cached_tokens,
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
    )


def said(reading):
    return reading.usage, reading.model, reading.finish_reason, reading.tool_calls, reading.error


@each_api
def test_token_counts_are_the_providers(api):
    for exchange in answered(api):
        reading = exchange.read(exchange.as_json())
        assert counts(reading.usage) == stated_counts(exchange), exchange
        assert reading.usage or reading.error, exchange
        if exchange.streamed:
            assert reading.ended == reading.usage_is_final == (reading.error is None), exchange
        assert reading.finish_reason != "other", exchange


@each_api
def test_sdk_objects_read_as_their_json_does(api, provider):
    client = client_for(api, provider)
    for exchange in answered(api):
        expected = said(exchange.read(exchange.as_json()))
        objects = exchange.as_objects(provider, client)
        assert said(exchange.read(objects)) == expected, exchange
        if not exchange.streamed:
            assert said(read_any(objects)) == expected, exchange


@each_api
def test_the_format_is_recognised_without_being_named(api):
    for exchange in answered(api):
        expected = exchange.read(exchange.as_json())
        assert read_any(exchange.response).usage == expected.usage, exchange
        if exchange.streamed:
            reader = ANY.reader({})
            for event in exchange.as_json():
                reader.feed(event)
            assert (said(reader), reader.ended) == (said(expected), expected.ended), exchange


@each_api
def test_the_bound_covers_every_request_that_determines_its_cost(api):
    determined = [each for each in answered(api) if not each.demand().open_ended]
    assert len(determined) > len(answered(api)) / 2
    for exchange in determined:
        usage = exchange.read(exchange.as_json()).usage
        assert not usage or exchange.demand().most.input_tokens >= usage.input_tokens, exchange
        hold, cost = exchange.hold_and_cost() or (0, 0)
        assert hold >= cost, exchange


@each_api
def test_an_error_body_has_no_usage(api):
    template = answered(api)[0]
    for each in recordings(api):
        if each["status"] != 200:
            exchange = replace(template, **each)
            assert exchange.demand().most.input_tokens > 0
            assert exchange.read(exchange.response).usage is None


def test_how_close_holds_come_to_costs():
    ratios, at_most = {False: [], True: []}, []
    for exchange in (each for api in FORMATS for each in answered(api)):
        hold, cost = exchange.hold_and_cost(ALLOWANCE) or (0, 0)
        if cost:
            ratios[exchange.demand().open_ended].append(hold / cost)
            longest = max_output(exchange.provider, exchange.model) or UNKNOWN_MAX_OUTPUT
            at_most.append(exchange.hold_and_cost(ALLOWANCE, longest)[0] / cost)
    determined, open_ended = ratios.values()
    covered = sum(ratio >= 1 for ratio in open_ended)
    print(f"\nmedian hold to cost, of {len(determined)} requests: {median(determined):.1f}")
    print(f"the same of all, with no cap held as the longest output: {median(at_most):.0f}")
    print(f"open-ended requests covered: {covered} of {len(open_ended)}")
    assert median(determined) < 5
    assert covered / len(open_ended) > 0.98
