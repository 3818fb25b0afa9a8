import pickle
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from genai_prices import data_snapshot, types

from budgets.money import from_attos
from budgets.prices import Price, Prices, bare_name, max_output, provider_at, provider_of
from budgets.usage import Usage

NOW = datetime(2027, 1, 2, tzinfo=UTC).timestamp()
MILLION_IN = Usage(input_tokens=1_000_000)


def cost(usage, model, provider="", *, user=None, now=NOW, answered=None):
    rates = Prices(user).rates(provider, model, now, answered)
    return rates and from_attos(sum(rates.cost(usage)))


def source(provider, model, answered=None, user=None):
    rates = Prices(user).rates(provider, model, NOW, answered)
    return rates and rates.source.partition(": ")[2]


def test_cache_writes_are_a_part_of_the_input():
    user = {"m": Price(input=3, output=15, cache_write=3.75)}
    usage = Usage(12_307, 550, cache_write_tokens=12_304)
    assert cost(usage, "m", user=user) == Decimal("0.054399")


def test_omitted_rates_equal_the_plain_ones():
    usage = Usage(1000, 1000, 300, 200, 100, input_audio_tokens=50, output_image_tokens=5)
    assert cost(usage, "m", user={"m": {"input": 1, "output": 2}}) == Decimal("0.003")


def test_a_tier_prices_the_whole_request_and_keeps_the_fees():
    price = Price(input=1, output=0, web_search=10, above={200_000: Price(input=2, output=0)})
    user = {"m": pickle.loads(pickle.dumps(price))}
    assert cost(Usage(200_000), "m", user=user) == Decimal("0.2")
    assert cost(Usage(200_001, web_searches=1), "m", user=user) == Decimal("0.410002")
    held, _ = Prices(user).rates("", "m", NOW).ceiling(Usage(300_000))
    assert from_attos(held) == Decimal("0.6")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"input": -1, "output": 1}, "input"),
        ({"input": 1, "output": float("nan")}, "output"),
        ({"input": 1, "output": None}, "output"),
        ({"input": 1}, "output"),
        ({"input": 1, "output": 1, "cach_read": 1}, "cach_read"),
        ({"input": 1, "output": 1, "above": {-5: Price(input=1, output=1)}}, "above"),
        ({"input": 1, "output": 1, "above": {5: 2}}, "Price"),
    ],
)
def test_a_wrong_price_is_refused(options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        Price(**options)


@pytest.mark.parametrize("user", [{"m": 3}, {"m": "gtp-4o"}, {3: "gpt-4o"}, ["gpt-4o"]])
def test_wrong_prices_are_refused(user):
    with pytest.raises(ValueError, match="rice"):
        Prices(user)


@pytest.mark.parametrize(
    ("provider", "model", "listed"),
    [
        ("openai", "gpt-4o-2024-08-06", "openai/gpt-4o"),
        ("", "openai/gpt-4o", "openai/gpt-4o"),
        ("gateway.internal", "claude-sonnet-4-6", "anthropic/claude-sonnet-4-6"),
        ("127.0.0.1", "text-embedding-3-small", "openai/text-embedding-3-small"),
        ("", "models/gemini-2.5-flash", "google/gemini-2.5-flash"),
        ("vertex_ai", "publishers/google/models/gemini-2.5-flash", "google/gemini-2.5-flash"),
        ("azure", "azure/gpt-4o", "azure/gpt-4o"),
        ("groq", "openai/gpt-oss-120b", "groq/openai/gpt-oss-120b"),
        ("", "groq/openai/gpt-oss-120b", "groq/openai/gpt-oss-120b"),
        ("openrouter", "openrouter/openai/o3", "openrouter/openai/o3"),
        ("openrouter", "anthropic/claude-sonnet-4-5", "anthropic/claude-sonnet-4-5"),
        ("", "us.amazon.nova-pro-v1:0", "aws/amazon.nova-pro-v1:0"),
        ("bedrock", "bedrock/converse/us.amazon.nova-pro-v1:0", "aws/amazon.nova-pro-v1:0"),
        ("", "my-model", None),
        ("groq", "gpt-4o", None),
        ("openai", "whisper-1", None),
        ("openai", "tts-1", None),
        ("openrouter", "google/lyria-3-pro-preview", None),
    ],
)
def test_a_model_is_priced_by_who_serves_it(provider, model, listed):
    assert source(provider, model) == listed


def test_the_name_in_the_reply_wins_when_it_is_known():
    assert source("azure", "prod", answered="gpt-4o-mini") == "azure/gpt-4o-mini"
    assert source("openai", "gpt-4o", answered="mystery") == "openai/gpt-4o"


def test_a_bedrock_reply_does_not_undo_the_routing_prefix():
    model = "global.anthropic.claude-sonnet-4-5-20250929-v1:0"
    assert source("bedrock", model, answered="claude-sonnet-4-5-20250929") == f"aws/{model}"


def test_the_users_entry_wins_over_catalogue_and_reply():
    user = {"gpt-4o": Price(input=7, output=7), "prod": "azure/gpt-4o-mini", "twin": "gpt-4o"}
    assert cost(MILLION_IN, "openai/gpt-4o", "openai", user=user, answered="gpt-5") == 7
    assert cost(MILLION_IN, "twin", user=user) == 7
    assert source("azure", "prod", "gpt-5", user) == "azure/gpt-4o-mini"


def test_ollama_is_free_unless_the_user_prices_it():
    assert cost(MILLION_IN, "ollama/deepseek-r1") == 0
    assert cost(MILLION_IN, "gpt-oss:20b", "ollama", answered="gpt-4o") == 0
    assert cost(MILLION_IN, "ollama/qwen", user={"qwen": Price(input=1, output=1)}) == 1


def test_a_stated_cost_wins_and_is_shared_between_input_and_output():
    rates = Prices({"m": Price(input=1, output=3)}).rates("", "m", NOW)
    assert [*map(from_attos, rates.cost(Usage(10, 10, cost=Decimal(8))))] == [2, 6]
    assert rates.ceiling(Usage(10, cost=Decimal(8))) == (8 * 10**18, 0)


def test_an_advisor_is_charged_at_its_own_rates():
    usage = Usage(1000, extras=(("claude-opus-4-6", Usage(1000)), (None, Usage(1000))))
    assert cost(usage, "claude-sonnet-4-6") == Decimal("0.011")


def test_refreshed_prices_take_effect():
    prices = Prices()
    assert prices.rates("openai", "gpt-new", NOW) is None
    bundled = prices.rates("openai", "gpt-4o", NOW)
    price = types.ModelPrice(input_mtok=Decimal(9))
    model = types.ModelInfo("gpt-any", types.ClauseStartsWith("gpt-"), prices=price)
    seller = types.Provider("openai", "OpenAI", "https://api", models=[model])
    data_snapshot.set_custom_snapshot(data_snapshot.DataSnapshot([seller], from_auto_update=True))
    try:
        for name in ("gpt-new", "gpt-4o"):
            assert prices.rates("openai", name, NOW).cost(MILLION_IN) == (9 * 10**18, 0)
    finally:
        data_snapshot.set_custom_snapshot(None)
    assert prices.rates("openai", "gpt-4o", NOW).standard == bundled.standard


def test_rates_are_kept_but_not_without_bound():
    prices = Prices({"m": Price(input=1, output=1)})
    first = prices.rates("openai", "gpt-4o", NOW)
    assert prices.rates("openai", "gpt-4o", NOW + 60) is first
    for reply in range(5000):
        prices.rates("", "m", NOW, str(reply))
    assert prices.rates("openai", "gpt-4o", NOW) is not first


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://api.openai.com/v1/", "openai"),
        ("https://eu.api.openai.com/v1", "openai"),
        ("https://eu.openrouter.ai/api/v1", "openrouter"),
        ("https://api.together.ai/v1", "together_ai"),
        ("https://acme.openai.azure.com/openai/", "azure"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "gemini"),
        ("https://us-east5-aiplatform.googleapis.com/v1", "vertex_ai"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com", "bedrock"),
        ("https://user:secret@openrouter.ai/api/v1", "openrouter"),
        ("https://api.x.ai/v1", "xai"),
        ("http://gpu-box:11434/v1", "ollama"),
        ("http://127.0.0.1:8000/v1", ""),
        ("https://gateway.example/api.openai.com", ""),
        ("https://[broken", ""),
    ],
)
def test_provider_at(url, provider):
    assert provider_at(url) == provider


@pytest.mark.parametrize(
    ("model", "provider", "bare"),
    [
        ("gpt-4o", "openai", "gpt-4o"),
        ("models/gemini-2.5-flash", "gemini", "gemini-2.5-flash"),
        ("openrouter/openai/o3", "openrouter", "openai/o3"),
        ("acme/own-model", "", "acme/own-model"),
    ],
)
def test_names(model, provider, bare):
    assert (provider_of(model), bare_name(model)) == (provider, bare)


def test_output_limits():
    assert max_output("openai", "gpt-4o") == max_output("", "openai/gpt-4o") == 16_384
    assert max_output("", "my-model") is None
    assert Prices({"prod": "azure/gpt-4o"}).max_output("azure", "prod") == 16_384


def test_describe():
    described = Prices().describe("gpt-6.2-sol", NOW)
    assert "genai-prices" in described.source
    assert described.rates["standard"]["cache_read"] == Decimal("0.1")
    assert described.rates["priority, above 272,000 input tokens"]["input"] == 8
    assert Prices().describe("my-model") is None


def test_nothing_heavy_is_imported_before_it_is_needed():
    script = (
        "import sys, budgets.prices as p; assert 'genai_prices' not in sys.modules;"
        "p.Prices.warm(); assert 'genai_prices' in sys.modules and 'litellm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
