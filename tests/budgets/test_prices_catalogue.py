"""Our integer arithmetic against genai-prices' own, across its whole catalogue."""

import random
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
from genai_prices.data import providers

from budgets.catalogue import Listing
from budgets.money import from_attos
from budgets.prices import Prices
from budgets.usage import Usage

NOW = datetime(2027, 1, 2, tzinfo=UTC).timestamp()
DAY = 86_400
CONTEXTS = {
    None: None,
    "flex": {"service_tier": "flex"},
    "priority": {"service_tier": "priority"},
    "fast": {"service_tier": "fast", "speed": "fast"},
    "batch": {"processing": "batch"},
}
THEIR_NAMES = {
    "cached_tokens": "cache_read_tokens",
    "long_cache_write_tokens": "cache_write_1h_tokens",
    "cached_audio_tokens": "cache_audio_read_tokens",
    "reasoning_tokens": "output_reasoning_tokens",
    "file_searches": "storage_searches",
}


def random_usage(rng, *, long_writes):
    size = rng.choice([100, 20_000, 150_000])
    plain, cached, written, long, audio, cached_audio, image = (
        rng.choice([0, rng.randrange(size)]) for _ in range(7)
    )
    long *= long_writes
    said, reasoning, spoken, drawn = (rng.choice([0, rng.randrange(5000)]) for _ in range(4))
    return Usage(
        input_tokens=plain + cached + written + long + audio + cached_audio + image,
        output_tokens=said + reasoning + spoken + drawn,
        cached_tokens=cached + cached_audio,
        cache_write_tokens=written + long,
        long_cache_write_tokens=long,
        input_audio_tokens=audio + cached_audio,
        cached_audio_tokens=cached_audio,
        input_image_tokens=image,
        reasoning_tokens=reasoning,
        output_audio_tokens=spoken,
        output_image_tokens=drawn,
        web_searches=rng.randrange(3),
        file_searches=rng.randrange(3),
        service_tier=rng.choice(list(CONTEXTS)),
    )


def their_cost(seller, model, usage, now):
    counts = {name: getattr(usage, name) for name in Usage.__slots__}
    counts = {THEIR_NAMES.get(name, name): n for name, n in counts.items() if type(n) is int}
    return model.calc_price(
        genai_prices.Usage(**counts, cache_image_read_tokens=0),
        seller,
        genai_request_timestamp=datetime.fromtimestamp(now, UTC),
        price_context=CONTEXTS[usage.service_tier],
    )


def test_every_model_costs_what_genai_prices_says_and_no_more_than_its_ceiling():
    rng = random.Random(1)
    compared = 0
    for seller in providers:
        for model in seller.models:
            now = NOW + rng.uniform(-500, 200) * DAY
            rates = Listing(seller, model).rates(now)
            if rates is None:
                continue
            # OpenAI's long cache writes are ours alone.
            usage = random_usage(rng, long_writes="gpt-" not in model.id)
            theirs = their_cost(seller, model, usage, now)
            cost_in, cost_out = rates.cost(usage)
            # A few prices have more digits than an attodollar a token can hold.
            for ours, expected in (
                (cost_in + cost_out, theirs.total_price),
                (cost_out, theirs.output_price),
            ):
                assert abs(from_attos(ours) - expected) < Decimal("1e-11"), (model.id, usage)
            bound = replace(usage, input_tokens=usage.input_tokens * rng.choice([1, 4]))
            most_in, each_out = rates.ceiling(bound)
            assert most_in >= cost_in, (model.id, usage)
            assert each_out * usage.output_tokens >= cost_out, (model.id, usage)
            compared += 1
    assert compared > 2000


def test_kept_rates_follow_dated_and_hourly_changes():
    prices = Prices()
    usage = Usage(1000, 1000)
    for provider, model, start, step in (
        ("deepseek", "deepseek-reasoner", datetime(2025, 6, 1, tzinfo=UTC).timestamp(), 900),
        ("google", "gemini-2.5-pro", NOW - 40 * DAY, DAY / 4),
    ):
        seen = set()
        moments = [start + n * step + nudge for n in range(200) for nudge in (-0.001, 0)]
        for now in moments + moments[::-7]:
            expected = genai_prices.calc_price(
                genai_prices.Usage(input_tokens=1000, output_tokens=1000),
                model,
                provider_id=provider,
                genai_request_timestamp=datetime.fromtimestamp(now, UTC),
            ).total_price
            assert from_attos(sum(prices.rates(provider, model, now).cost(usage))) == expected
            seen.add(expected)
        assert len(seen) > 1
