import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from budgets.money import from_attos
from budgets.prices import Prices
from resilience.clients.formats.anthropic_messages import MESSAGES
from resilience.clients.formats.bedrock_converse import CONVERSE
from resilience.clients.formats.detect import read_any
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.gemini import GEMINI
from resilience.clients.formats.openai_chat import CHAT
from resilience.clients.formats.openai_responses import RESPONSES
from tests.shared import shared_file

CASES = json.loads(shared_file("cost_cases.json").read_text())
NOW = datetime.fromisoformat(CASES["priced_on"]).replace(tzinfo=UTC).timestamp()
FORMATS = {
    "chat.completions": CHAT,
    "responses": RESPONSES,
    "embeddings": EMBEDDINGS,
    "messages": MESSAGES,
    "generateContent": GEMINI,
    "converse": CONVERSE,
}
# genai-prices follows dated changes, but leaves out these two charges.
LITELLM_IS_RIGHT = ("openai_cache_write_12h", "anthropic_geo_us")


@pytest.mark.parametrize("case", CASES["cases"] + CASES["disagreements"], ids=lambda c: c["id"])
def test_the_cost_is_exact(case):
    source = "litellm_usd" if case["id"] in LITELLM_IS_RIGHT else "genai_prices_usd"
    reply = {case["usage_key"]: case["usage"], **case.get("response_fields", {})}
    usage = FORMATS[case["api"]].read(reply).usage
    assert read_any(reply).usage == usage
    for provider in (case["provider"], ""):
        cost = sum(Prices().rates(provider, case["model"], NOW).cost(usage))
        assert from_attos(cost) == Decimal(case.get("usd") or case[source])
