import traceback
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Cache,
    Fallback,
    History,
    Price,
    RateLimit,
    Retry,
    Slack,
    Stack,
    Timeout,
    context,
    last_call,
)
from resilience.config.durations import parse_duration
from resilience.config.problems import ConfigError
from resilience.config.reader import read_config
from resilience.testing import Reply

TOML = """
store = "memory://"
namespace = "${STAGE:-test}"
fallback = ["gpt-4o-mini"]
lease = "1m"
history = { url = "sqlite:///history.db", prompts = true }

[[budget]]
daily = 0.1
warn_at = ["50%", 0.9]

[[budget]]
monthly = "${MONTHLY}"
per = "tenant"
overrides.plan.pro.monthly = "unlimited"

[rate_limit]
tpm = 200_000
max_wait = "1m30s"

[retry]
attempts = 2
base = "1ms"

[breaker]

[cache]
ttl = "1h"

[timeout]
total = "2m"

[prices]
"my-1.5" = { input = 1, output = 2, above = { 1000 = { input = 2, output = 4 } } }

[[alerts]]
slack = "${HOOK}"
duration_above = "5m"

[agents]
max_steps = 3
"""
YAML = """
store: memory://
namespace: ${STAGE:-test}
fallback: gpt-4o-mini
lease: 1m
history: {url: "sqlite:///history.db", prompts: yes}
budget:
  - {daily: 0.1, warn_at: [50%, 0.9]}
  - monthly: ${MONTHLY}
    per: tenant
    overrides: {plan: {pro: {monthly: null}}}
rate_limit: {tpm: 2e5, max_wait: 90}
retry: {attempts: 2, base: 1ms}
breaker:
cache: {ttl: 1h}
timeout: {total: 2m}
prices:
  my-1.5: {input: 1, output: 2, above: {1000: {input: 2, output: 4}}}
alerts:
  - slack: ${HOOK}
    duration_above: 5m
agents: {max_steps: 3}
"""


@pytest.fixture
def write(tmp_path, monkeypatch, provider):
    monkeypatch.setenv("MONTHLY", "0")
    monkeypatch.setenv("HOOK", f"{provider.url}/canary")

    def write(kind, text, encoding="utf-8"):
        path = tmp_path / f"resilience.{kind}"
        path.write_text(text, encoding=encoding)
        return path

    return write


@pytest.mark.parametrize(
    "file",
    [("toml", TOML), ("toml", TOML, "utf-8-sig"), ("yaml", YAML), ("yml", YAML, "utf-16")],
    ids=["toml", "toml-bom", "yaml", "yaml-utf16"],
)
def test_a_file_gives_what_code_would(write, file, tmp_path, provider):
    assert dict(read_config(write(*file))) == {
        "layers": [
            Timeout(total=120),
            Cache(ttl=3600),
            Fallback("gpt-4o-mini").model_copy(update={"chains": Anything()}),
            Retry(attempts=2, base=0.001),
            Breaker(),
            RateLimit(tpm=200_000, max_wait=90),
            Budget(daily=Decimal("0.1"), warn_at=[0.5, 0.9]),
            Budget(monthly=0, per="tenant", overrides={"plan": {"pro": {"monthly": None}}}),
        ],
        "store": "memory://",
        "namespace": "test",
        "lease": 60,
        "history": History(url=f"sqlite:///{tmp_path}/history.db", prompts=True),
        "prices": {"my-1.5": Price(input=1, output=2, above={1000: Price(input=2, output=4)})},
        "alerts": [Slack(f"{provider.url}/canary", duration_above=300)],
        "agent_defaults": {"max_steps": 3},
    }


class Anything:
    """Targets compare by identity. The next test follows the chain."""

    def __eq__(self, other):
        return True


def test_the_stack_works_and_code_can_add_to_it(write, monkeypatch, provider):
    monkeypatch.setenv("RESILIENCE_CONFIG", str(write("toml", TOML)))
    provider.always("gpt-4o", Reply(status=503))
    seen = []

    async def note(call, call_next):
        seen.append(call.model)
        return await call_next(call)

    with Stack.from_file(None, note, alerts=[]) as stack:
        create = stack.wrap(provider.openai()).chat.completions.create
        request = {"model": "gpt-4o", "messages": [], "max_tokens": 9}
        with context(tenant="acme", plan="pro"):
            create(**request)
        assert [each.model for each in last_call().attempts] == ["gpt-4o", "gpt-4o", "gpt-4o-mini"]
        with context(tenant="acme"), pytest.raises(BudgetExceededError):
            create(**request)
        assert (seen, stack.agent_defaults) == (["gpt-4o"] * 2, {"max_steps": 3})


def test_yaml_labels_stay_as_written(write):
    text = "budget: {daily: 1, only: {country: NO, agent: 007}, overrides: {v: {1.10: {daily: 2}}}}"
    (budget,) = read_config(write("yaml", text))["layers"]
    assert (budget.only, [*budget.overrides["v"]]) == ({"country": "NO", "agent": "007"}, ["1.10"])


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 28))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60)
)
MISTAKES = [
    ("toml", "[budgets]\ndaily = 1", "Did you mean 'budget'?"),
    ("toml", "[[budget]]\ndaily = 1\n[[budget]]\ndialy = 1", "in budget number 2: Budget has no"),
    ("toml", "[budget]\ndaily = -1", "zero or more"),
    ("toml", "[budget]\ndaily = nan", "finite"),
    ("toml", '[budget]\ndaily = 1\nstore = "memory://"', "above the first [table]"),
    ("toml", "[budget]\ndaily = 1\n[budget]\ndaily = 2", "[[budget]]"),
    ("toml", '[timeout]\ntotal = "soon"', "total: 'soon' is not a duration"),
    ("toml", "[prices]\ngpt-4.1 = { input = 1, output = 2 }", "put quotes around"),
    ("toml", '[fallback.chains]\ngpt-4.1 = ["o3"]', "put quotes around"),
    ("toml", "[prices]\nmine = { input = 1 }", "in prices.mine: a price needs"),
    ("toml", 'fallback = "mine"\n[budget]\ndaily = 1', "mine"),
    ("toml", 'store = "${NOT_SET}"', "in store: the environment variable NOT_SET is not set"),
    ("toml", 'store = "${NOT SET}"', "${NAME}"),
    ("toml", "lease = 0", "lease must be"),
    ("toml", "", "empty"),
    ("toml", "a = " + "[" * 5000 + "]" * 5000, "nested"),
    ("toml", "#" * 4_000_001, "larger"),
    ("yaml", "budget:\n  daily: 1\n  daily: 2", "line 3 gives 'daily' again"),
    ("yaml", "budget:\n  daily:\n", "daily has no value"),
    ("yaml", "budget:\n  daily: 1,5\n", "must be a number"),
    ("yaml", "budget:\ndaily: 5", "'daily' belongs inside `budget`"),
    ("yaml", "timeout: 30", 'as in timeout = { total = "30s" }'),
    ("yaml", "budget: {daily: 1, overrides: {pro: {daily: 5}}}", "overrides.plan.pro.daily"),
    ("yaml", "fallback: {gpt-4o: gpt-4o-mini}", "in `chains`"),
    ("yaml", "background: never", "in background: expected true or false"),
    ("yaml", "namespace: $STAGE", "with braces"),
    ("yaml", "alerts: {webhook: 'http://127.0.0.1/', secret: $SECRET}", "with braces"),
    ("yaml", "store: localhost", "memory://"),
    ("yaml", "budget: 100", "expected a table"),
    ("yaml", "retry:\n  on: x", "on takes exception classes"),
    ("yaml", "- budget", "keys with values"),
    ("yaml", "layers: []", "a key of its own"),
    ("yaml", "store: a\n---\nstore: b", "several YAML documents"),
    ("yaml", "store: !!python/name:os.getcwd ''", "not valid YAML at line 1"),
    ("yaml", "a: " + "[" * 5000, "nested"),
    ("yaml", "a: &a [*a]", "nested"),
    ("yaml", BOMB, "values"),
    ("yaml", MERGES, "no key 'a0'"),
    ("json", "{}", ".toml, .yaml or .yml"),
]


@pytest.mark.parametrize(("kind", "text", "complaint"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_names_the_file_and_the_cause(write, kind, text, complaint):
    path = write(kind, text)
    with pytest.raises(ConfigError) as caught:
        Stack.from_file(path)
    assert str(caught.value).startswith(str(path))
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "budget: {daily: '${SECRET}'}",
        "timeout: {total: '${SECRET}'}",
        "retry: {attempts: '${HOOK}'}",
        "store: 'rediz://:canary@localhost'",
        "store: 'redis://:canary@localhost:port'",
        "store: 'redis://:canary/x@localhost'",
        "history: 'mysql://me:canary@localhost'",
        "alerts: 'https://example.com/canary'",
        "alerts: [{'slack:https://example.com/canary': 1}]",
        "alerts: [{slack: 'example.com/canary'}]",
        "alerts: [{webhook: 'https://example.com', secret: *canary}]",
        "alerts: [{webhook: 'https://example.com', secret: [canary]}]",
        "store: 'redis://:canary@localhost\n",
    ],
)
def test_no_complaint_shows_a_secret(write, monkeypatch, text):
    monkeypatch.setenv("SECRET", "canary" * 20)
    with pytest.raises(ConfigError) as caught:
        Stack.from_file(write("yaml", text))
    assert "canary" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_a_missing_file_and_no_file(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        Stack.from_file(tmp_path / "typo.toml")
    with pytest.raises(ConfigError, match="RESILIENCE_CONFIG"):
        Stack.from_file()


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(hours, minutes, millis, gap):
    text = gap.join((f"{hours}h", f"{minutes}m", f"{millis}ms"))
    assert parse_duration(text) == pytest.approx(hours * 3600 + minutes * 60 + millis / 1000)


def test_switches_amounts_and_destinations_as_people_type_them(write):
    text = """
store: memory://
history: on
background: no
cache: off
retry: yes
budget: {daily: $100, monthly: "2,500.50"}
alerts:
  slack: {url: "http://127.0.0.1/a", events: [breaker_opened]}
  webhook: http://127.0.0.1/b
"""
    config = read_config(write("yaml", text))
    assert config["layers"] == [Retry(), Budget(daily=100, monthly=Decimal("2500.5"))]
    assert (config["background"], config["history"]) == (False, None)
    slack, webhook = config["alerts"]
    assert slack == Slack("http://127.0.0.1/a", events=["breaker_opened"])
    assert type(webhook).__name__ == "Webhook"
