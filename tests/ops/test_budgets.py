from decimal import Decimal

import pytest
from prometheus_client import generate_latest

from resilience import Budget, BudgetExceededError, Price, Usage, fleet_registry


@pytest.fixture
def app(make_stack, dollar_calls, ask):
    stack = make_stack(Budget(daily=100), Budget(daily=2, per="tenant"), **dollar_calls)
    for tenant in ("acme", "acme", "globex"):
        ask(stack, tenant=tenant)
    return stack


def figures(result, *names):
    return [tuple(entry[name] for name in names) for entry in result.json]


def test_status_needs_only_the_store(run, app):
    assert figures(run("budgets", "status", "--json"), "scope", "limit", "spent", "remaining") == [
        ({}, "100", "3", "97"),
        ({"tenant": "acme"}, "2", "2", "0"),
        ({"tenant": "globex"}, "2", "1", "1"),
    ]
    (row,) = run("budgets", "status", "tenant=globex").out.splitlines()[1:]
    assert row.split()[:6] == ["daily", "tenant=globex", "$2.00", "$1.00", "$0.00", "$1.00"]


def test_gauge_command_and_enforcement_agree_after_a_restart(run, make_stack, ask):
    def start(tokens):
        prices = {"gpt-4o": Price(input=0, output=10_000_000)}
        return make_stack(Budget(daily=400), prices=prices, estimate=Usage(output_tokens=tokens))

    with start(5) as before:
        ask(before)
    assert figures(run("budgets", "status", "--json"), "remaining") == [("350",)]
    gauges = generate_latest(fleet_registry(start(5))).decode().splitlines()
    assert [g.split()[-1] for g in gauges if g.startswith("resilience_budget_rem")] == ["350.0"]
    with pytest.raises(BudgetExceededError):
        ask(start(36))
    assert ask(start(35)).attempts[0].held == 350


@pytest.mark.parametrize(
    "words",
    [
        "daily 3 tenant=acme",
        "daily $3.00 --tenant acme",
        "--daily 3 --scope tenant=acme",
        "--tenant=acme daily=3 --unit usd",
        "--period daily --limit 3 tenant=acme",
        "3 --period daily tenant=acme",
        "daily tenant=acme 3",
        "--amount 3 --period daily --tenant acme",
        "daily 3 --per tenant",
    ],
)
def test_a_limit_set_by_hand_binds_from_the_next_call(run, app, ask, words):
    with pytest.raises(BudgetExceededError):
        ask(app, tenant="acme")
    result = run("budgets", "set", *words.split())
    assert (result.code, "*$3.00" in result.out) == (0, True)
    assert ask(app, tenant="acme").status == "success"
    with pytest.raises(BudgetExceededError):
        ask(app, tenant="acme")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("daily -7", "zero or more"),
        ("daily 1,5", "must be a number"),
        ("daily=nan", "finite"),
        ("daily 5 monthly 50", "no worker declares a monthly budget"),
        ("daily 5 tenant=*", "--per tenant"),
        ("daily unlimited", "use `unset`"),
        ("5 tenant=acme", "Say which limit"),
        ("daily", "Give a limit and its amount"),
        ("dayly 5", "Did you mean 'daily'"),
        ("daily 5 acme", "name=value"),
        ("daily 5 tenant=", "has no value"),
        ("daily 5 tenat=acme", "no worker declares"),
        ("daily 5 tenant=a tenant=b", "twice"),
        ("daily 5 --unit euros", "'usd', 'tokens' or 'calls'"),
        ("daily 5 reason=x", "--reason"),
        ("daily 5 --forse", "no option '--forse'"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(run, app, words, complaint):
    result = run("budgets", "set", *words.split())
    assert (result.code, result.out) == (2, "")
    assert complaint in result.err
    assert len(result.err.splitlines()) == 1
    assert app.audit() == []


def test_unset_and_audit(run, app):
    run("budgets", "set", "daily", "1,500", "--reason", "launch", "--by", "on-call")
    assert app.budgets.remaining("daily") == 1497
    assert run("budgets", "unset", "daily").code == 0
    assert app.budgets.remaining("daily") == 97
    assert run("budgets", "unset", "daily").code == 1
    unset, was_set = run("audit", "--json").json
    assert (unset["action"], "@" in unset["by"]) == ("budgets unset", True)
    assert (was_set["by"], was_set["reason"]) == ("on-call", "launch")
    assert "launch" in run("audit").out


def test_reset_shows_what_it_will_zero_and_zeroes_only_that(run, app):
    declined = run("budgets", "reset", "tenant=acme", typed="n\n")
    assert (declined.code, "tenant=acme" in declined.out) == (1, True)
    assert run("budgets", "reset", "--tenant", "acme", "--unconfirmed", "--yes").code == 0
    assert [each.spent for each in app.budgets.status()] == [3, 2, 1]
    assert run("budgets", "reset", "daily", "tenant=acme", "--yes").code == 0
    assert [each.spent for each in app.budgets.status()] == [3, 1, 0]
    assert run("budgets", "reset", "team=acme", "--yes").code == 1


def test_top_and_forecast(run, app):
    assert figures(run("budgets", "top", "-n", "1", "--json"), "scope") == [({"tenant": "acme"},)]
    (entry,) = run("budgets", "forecast", "tenant=acme", "--json").json
    assert Decimal(entry["projected"]) >= 2
    assert "now" in run("budgets", "forecast", "tenant=acme").out


def test_a_tenants_name_stays_text(run, app, ask):
    ask(app, tenant="[red]x[/] :fire: \x1b[2J\n")
    for command in (["budgets", "status"], ["budgets", "top"], ["status"]):
        assert r"[red]x[/] :fire: \x1b[2J\n" in run(*command).out


def test_a_limit_set_by_hand_is_listed_with_no_spend_but_is_no_spender(run, app):
    run("budgets", "set", "daily", "9", "--per", "tenant")
    result = run("budgets", "set", "daily", "0", "tenant=acmee")
    assert "Nothing is spent for tenant=acmee" in result.err
    assert figures(run("budgets", "status", "--json"), "scope", "limit")[1:] == [
        ({"tenant": "acme"}, "9"),
        ({"tenant": "globex"}, "9"),
        ({"tenant": "acmee"}, "0"),
    ]
    assert "tenant=acmee" in run("budgets", "status").out
    assert "tenant=acmee" not in run("budgets", "top").out
    assert len(app.budgets.overview(2)) == 3


def test_only_a_scope_with_no_spend_is_queried(run, app):
    assert run("budgets", "set", "daily", "3", "tenant=acme").err == ""
    assert "spelt right" in run("budgets", "reset", "tenant=acmee", "--yes").err
    assert run("budgets", "reset", "tenant=acme", "--yes").err == ""


def test_a_tenant_named_star_is_one_tenant(run, app, ask):
    ask(app, tenant="*")
    assert run("budgets", "set", "daily", "7", "tenant=*").code == 0
    assert [each.scope for each in app.budgets.status() if each.set_by_hand] == [{"tenant": "*"}]


def test_top_takes_bare_words_and_json_may_come_first(run, app):
    assert figures(run("--json", "budgets", "top", "1", "tenant"), "spent") == [("2",)]


def test_the_audit_log_is_in_plain_words(run, app):
    for words in (
        "budgets set daily 1,500.50",
        "budgets set daily 5 --per tenant",
        "budgets unset daily --per tenant",
        "budgets reset tenant=acme --yes",
        "limits set rpm 10 model=gpt-4o",
        "limits unset gpt-4o rpm",
        "breakers open gpt-4o --for 90m",
    ):
        assert run(*words.split()).code == 0
    assert [change.target for change in reversed(app.audit())] == [
        "daily limit for all calls to $1,500.50",
        "daily limit for each tenant to $5",
        "daily limit for each tenant",
        "all budgets for tenant='acme'",
        "rpm=10 for model='gpt-4o'",
        "rpm for model='gpt-4o'",
        "gpt-4o for 1h 30m",
    ]


def test_a_refusal_gives_a_long_wait_in_hours(make_local_stack, dollar_calls, ask, clock):
    stack = make_local_stack(Budget(daily=1), clock=clock, **dollar_calls)
    ask(stack)
    clock.advance(29 * 60)
    with pytest.raises(BudgetExceededError, match=r"Try again in 11h 31m\."):
        ask(stack)


@pytest.mark.parametrize("command", ["status", "forecast"])
def test_a_table_keeps_to_the_biggest_spenders(run, app, monkeypatch, command):
    monkeypatch.setattr("resilience.ops.commands.budgets._SHOWN", 1)
    result = run("budgets", command)
    assert ("acme" in result.out, "globex" in result.out) == (True, False)
    assert "--all" in result.err
    assert "globex" in run("budgets", command, "--all").out


def test_a_soft_limits_alert_never_lowers_the_hard_one(run, make_stack, dollar_calls, ask):
    seen = []
    soft = Budget(daily=1, monthly=1, per="tenant", enforcement="soft", warn_at=None)
    stack = make_stack(soft, Budget(daily=50, per="tenant"), alerts=[seen.append], **dollar_calls)
    ask(stack, tenant="acme")
    assert [run(*alert.command.split()[1:]).code for alert in seen] == [0, 0]
    limits = {(e.period, e.enforcement): e.limit for e in stack.budgets.status()}
    assert limits == {("daily", "soft"): 1, ("daily", "hard"): 50, ("monthly", "soft"): 2}


def test_set_takes_a_scope_as_status_shows_it(run, make_stack, dollar_calls, ask):
    stack = make_stack(Budget(daily=1, per="tenant", only={"plan": "free"}), **dollar_calls)
    ask(stack, tenant="acme", plan="free")
    assert "plan=free tenant=acme" in run("budgets", "status").out
    assert run("budgets", "set", "daily", "2", "plan=pro", "tenant=acme").code == 2
    assert run("budgets", "set", "daily", "2", "plan=free", "tenant=acme").code == 0
    assert ask(stack, tenant="acme", plan="free").status == "success"
    assert run("budgets", "unset", "daily", "plan=free", "tenant=acme").code == 0


def test_a_limit_that_no_call_has_worked_out_is_not_shown_as_none(run, make_stack, ask):
    plans = {"acme": None, "globex": 5}
    ask(
        make_stack(Budget(daily=lambda labels: plans[labels["tenant"]], per="tenant")),
        tenant="acme",
    )
    rows = [run("budgets", "status", f"tenant={name}").out.splitlines()[1] for name in plans]
    assert [row.split()[2] for row in rows] == ["none", "?"]
