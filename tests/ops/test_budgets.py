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
        ("daily 5 monthly=nan", "finite"),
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
