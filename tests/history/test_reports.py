"""Filters and reports."""

import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import openai
import pytest
from sqlalchemy import event

from resilience import Fallback, Price, Usage, context, report_usage
from resilience.history import totals
from resilience.testing import Reply
from tests.calls import DIME, PRICES, dime

NOW = datetime(2026, 3, 11, 15, tzinfo=UTC)  # a Wednesday


@pytest.fixture
def stack(keeping, clock, provider):
    clock.set(NOW)
    provider.always(dime())
    return keeping(clock=clock)


@pytest.fixture
def at(stack, clock, call):
    """Makes a call that many days ago."""

    def at(days, *args, **labels):
        clock.set(NOW - timedelta(days=days))
        try:
            return call(stack, *args, **labels)
        finally:
            clock.set(NOW)

    return at


def test_periods(stack, at):
    for days in (40, 10, 2, 1, 0):
        at(days)
    history = stack.history

    assert history.today().count() == history.yesterday().count() == 1
    assert (history.this_week().count(), history.this_month().count()) == (3, 4)
    assert (history.last_days(10).count(), history.last_days(11).count()) == (3, 4)
    assert history.between(date(2026, 3, 9), date(2026, 3, 10)).count() == 2
    assert history.between(NOW - timedelta(days=1), NOW).count() == 1
    assert history.between(None, date(2026, 3, 1)).count() == 2
    assert history.today().yesterday().count() == 0


def test_filters_chain_and_leave_their_source_alone(stack, call, provider, clock):
    plain = call(stack, tenant=42, agent="support", version=1)
    provider.script(lambda _: clock.advance(6) or Reply(input_tokens=20_000))
    large = call(stack, "b", tenant="acme", agent="support", version=2)
    streamed = call(stack, "a", {"stream": True})
    provider.script(Reply(status=400))
    with pytest.raises(openai.BadRequestError) as failed:
        call(stack, tenant="acme")
    history = stack.history
    support = history.agent("support")

    for chosen, expected in [
        (support.version(2), [large]),
        (support.tenant(42), [plain]),
        (support, [plain, large]),
        (support.agent("other"), []),
        (history.tenant(None), [streamed]),
        (history.model("b", "c"), [large]),
        (history.streaming(), [streamed]),
        (history.streaming(False).status("error", "timeout"), [failed.value.record]),
        (history.expensive(2), [large]),
        (history.expensive("2.000000001"), []),
        (history.slow(timedelta(seconds=6)), [large]),
        (history.many_tokens(), [large]),
    ]:
        assert [each.id for each in chosen] == [each.id for each in expected]
        assert chosen.count() == len(expected)


def test_pages_of_calls_that_started_together(stack, call):
    ids = [call(stack).id for _ in range(5)][::-1]

    first = stack.history.latest(3)
    second = stack.history.latest(3, before=first[-1].id)

    assert [each.id for each in first + second] == ids


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda h: h.status("eror"), "Did you mean 'error'"),
        (lambda h: h.last_days(0), "days must be"),
        (lambda h: h.between(date(2026, 2, 2), date(2026, 2, 1)), "before it starts"),
        (lambda h: h.between("yesterday"), "dates or datetimes"),
        (lambda h: h.expensive(-1), "cost must be"),
        (lambda h: h.latest(10**6), "limit must be"),
        (lambda h: h.cost_by("tenants"), "Did you mean 'tenant'"),
        (lambda h: h.last_days(9000).trend("hour"), "shorter period"),
        (lambda h: h.model("a").events(), "Events can be filtered"),
    ],
)
def test_bad_questions_say_why(make_local_stack, ask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ask(make_local_stack().history)


def test_a_summary_has_the_change_from_the_period_before(stack, at):
    for days in (14, 13, 7, 6, 1, 0):
        at(days)

    week, today = stack.history.last_days(7).summary(), stack.history.summary()

    assert (week.figures.cost, week.previous.cost) == (3 * DIME, 2 * DIME)
    assert (week.change["cost"], week.change["cost_per_call"]) == (0.5, 0)
    assert (week.start, week.end - week.start) == (datetime(2026, 3, 5, tzinfo=UTC), timedelta(7))
    assert (today.figures.calls, today.previous.calls) == (1, 1)
    assert stack.history.last_days(90).summary().change["calls"] is None
    assert week.to_dict()["figures"]["cost"] == "0.3"


def test_a_period_in_progress_is_compared_with_as_much_of_the_one_before(stack, at):
    for days in (2.1, 1.9, 1.1, 0.9, 0.1):  # 2.4 hours before and after this time of day
        at(days)

    today, yesterday = stack.history.summary(), stack.history.yesterday().summary()

    assert (today.figures.calls, today.previous.calls, today.change["cost"]) == (1, 1, 0)
    assert today.previous_end.replace(microsecond=0) == NOW - timedelta(days=1)
    assert (yesterday.figures.calls, yesterday.previous.calls) == (2, 2)


def test_a_daily_report_follows_the_period_and_takes_a_time(stack, at):
    at(1), at(1), at(0)
    history = stack.history

    reports = history.yesterday().daily(), history.daily(NOW), history.last_days(7).daily()

    assert [each.summary.figures.calls for each in reports] == [2, 1, 1]


def test_outliers_are_found_by_their_own_index(make_local_stack, call, provider, tmp_path):
    stack = make_local_stack(history=f"sqlite:///{tmp_path}/history.db", prices=PRICES)
    provider.script(dime(), Reply())
    call(stack), call(stack)
    stack.flush()
    plans = []

    @event.listens_for(stack._setup.telemetry.writer.database.load(), "before_cursor_execute")
    def explain(_, cursor, statement, parameters, *rest):
        if statement.startswith("SELECT"):
            plans.extend(cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    assert stack.history.expensive(DIME).cost_by("model")["a"].calls == 1
    assert stack.history.slow().latest() == stack.history.many_tokens().latest() == []
    assert str(plans).count("resilience_calls_outliers") == 3


def test_an_empty_history_has_empty_reports(stack):
    history = stack.history

    assert (history.figures().cost, history.figures().error_rate) == (0, None)
    assert history.trend() == history.cost_by("tenant") == history.daily().models == {}
    assert history.time_to_first_token().p50 is history.streaming_rate() is None


def test_each_attempt_is_billed_to_its_own_model(keeping, call):
    prices = {"a": Price(input=100, output=0), "b": Price(input=1000, output=0)}
    verdicts = iter([True, False])
    stack = keeping(Fallback("b", when=lambda reply: next(verdicts)), prices=prices)
    record = call(stack, tenant="acme")

    by_model = stack.history.cost_by("model")

    assert record.total_cost == stack.history.cost_by("tenant")["acme"].cost == Decimal("0.011")
    assert [(name, each.cost, each.calls) for name, each in by_model.items()] == [
        ("b", Decimal("0.01"), 1),
        ("a", Decimal("0.001"), 0),
    ]


def test_an_unknown_cost_is_counted_and_not_taken_for_zero(stack, call):
    call(stack), call(stack, "no-price")

    assert (stack.history.figures().cost, stack.history.figures().unpriced) == (DIME, 1)
    assert stack.history.latest()[0].total_cost is None


def test_agents_versions_and_days(stack, at, provider):
    at(2, agent="support", version=1)
    provider.always(Reply(input_tokens=250))
    at(0, "b", agent="support", version=2, tenant="acme")
    at(0, agent="triage", version=2)
    history = stack.history

    report, both = history.agent_report("support"), history.compare("support", 1, 2)

    assert (report.figures.cost, report.duration.calls) == (Decimal("0.125"), 2)
    assert (list(report.versions), list(report.models)) == (["1", "2"], ["a", "b"])
    assert (both.after.cost_per_call, both.change["cost_per_call"]) == (Decimal("0.025"), -0.75)
    assert [each.calls for each in history.trend().values()] == [1, 0, 2]
    assert history.today().trend("hour")[NOW].calls == 2
    assert list(history.daily().agents) == ["support", "triage"]
    assert history.daily(date(2026, 3, 9)).summary.figures.cost == DIME
    assert list(history.cost_by("tenant", 1)) == [""]


def test_streaming_rate_and_time_to_first_token(stack, call, provider, clock):
    for seconds in (3, 1, 2):
        provider.script(lambda _, seconds=seconds: clock.advance(seconds) or Reply())
        call(stack, "a", {"stream": True})
    call(stack)

    spread = stack.history.time_to_first_token()

    assert stack.history.streaming_rate() == 0.75
    assert (spread.calls, spread.p50, spread.longest) == (3, 2000, 3000)
    assert stack.history.figures().mean_first_token_ms == 2000


def test_totals_agree_with_the_calls_for_any_question(stack, clock, monkeypatch):
    monkeypatch.setattr(totals, "STEP", 40)
    luck = random.Random(6)

    @stack
    def work(model):
        clock.advance(luck.randrange(8))
        report_usage(Usage(luck.randrange(500), 1, cost=Decimal(luck.randrange(10**17)) / 10**18))

    for n in range(330):
        clock.set(NOW - timedelta(hours=luck.uniform(0, 100)))
        with context(tenant=luck.choice([None, "x", "y"]), agent=luck.choice("pq")):
            work(luck.choice("ab"))
        if n % 50 == 0:
            stack.flush()
    assert stack.history.tenant("y").model("a").purge() > 0
    everything = list(stack.history)

    for _ in range(40):
        start, end = sorted(NOW - timedelta(hours=luck.uniform(-9, 110)) for _ in range(2))
        chosen, by = stack.history.between(start, end), luck.choice(["tenant", "agent", "model"])
        expected = [each for each in everything if start <= each.started_at < end]
        for name, value in luck.sample([("tenant", "x"), ("agent", "p")], luck.randrange(3)):
            chosen = getattr(chosen, name)(value)
            expected = [each for each in expected if each.labels.get(name) == value]
        costs, hours = Counter(), Counter(int(each.started // 3600) for each in expected)
        for each in expected:
            costs[each.model if by == "model" else each.labels.get(by, "")] += each.total_cost

        assert {name: each.cost for name, each in chosen.cost_by(by).items()} == costs
        assert chosen.figures().total_tokens == sum(each.total_tokens for each in expected)
        trend = chosen.trend("hour").items()
        assert {t.timestamp() // 3600: each.calls for t, each in trend if each.calls} == hours
