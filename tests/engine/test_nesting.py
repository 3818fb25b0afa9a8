"""Stacks inside stacks."""

import openai
import pytest

from resilience import Budget, Fallback, RateLimit, Retry, Target
from resilience.testing import Reply
from tests.calls import DIME, DIMES, ask, dime, figures, passes


def nest(way, outer, inner, client):
    if way == "wrap of wrap":
        return lambda: ask(outer.wrap(inner.wrap(client)))
    if way == "function around client":
        return outer(lambda: ask(inner.wrap(client)))
    if way == "function around function":
        return outer(inner(lambda: ask(client)))
    if way == "attempt around client":
        return outer(lambda model="a": ask(inner.wrap(client), model))
    inside = inner(lambda model: ask(client, model))
    return outer(lambda model="a": inside(model))


WAYS = pytest.mark.parametrize(
    "way",
    [
        "wrap of wrap",
        "function around client",
        "function around function",
        "attempt around client",
        "attempt around attempt",
    ],
)


@WAYS
def test_each_ledger_is_charged_once_from_one_hold_and_slot(make_stack, provider, way):
    provider.always(dime())
    shared = RateLimit(concurrent=1, per=(), max_wait=0), Budget(daily=0.2)
    outer = make_stack(*shared, Budget(monthly=9), **DIMES)
    inner = make_stack(*shared, Budget(weekly=9), **DIMES)
    call = nest(way, outer, inner, provider.openai())
    assert [passes(call) for _ in range(3)] == [True, True, False]
    entries = outer.budgets.status() + inner.budgets.status()
    assert [(each.spent, each.held) for each in entries] == [(2 * DIME, 0)] * 4


@WAYS
def test_attempts_do_not_multiply(make_stack, provider, clock, way):
    provider.always(Reply(status=500))
    outer, inner = (make_stack(Fallback("b"), Retry(), clock=clock, **DIMES) for _ in range(2))
    with pytest.raises(openai.InternalServerError):
        nest(way, outer, inner, provider.openai())()
    assert (provider.count("a"), provider.count("b")) == (3, 3)


@WAYS
def test_stacks_on_different_stores_both_hold(make_stack, make_local_stack, provider, way):
    provider.always(dime())
    outer, inner = (
        make_stack(Budget(daily=0.1), **DIMES),
        make_local_stack(Budget(daily=9), **DIMES),
    )
    call = nest(way, outer, inner, provider.openai())
    assert [passes(call), passes(call)] == [True, False]
    assert figures(outer) == figures(inner) == (DIME, 0, 0)


def test_both_stacks_sinks_get_the_one_record(make_local_stack, provider):
    outside, inside = [], []
    outer, inner = make_local_stack(sinks=[outside.append]), make_local_stack(sinks=[inside.append])
    nest("function around client", outer, inner, provider.openai())()
    outer.flush()
    inner.flush()
    assert len(outside) == 1
    assert outside == inside


def test_a_target_that_both_list_is_tried_once(make_local_stack, provider):
    provider.always(Reply(status=500))
    layers = Fallback(Target("b", client=provider.openai(api_key="other"))), Retry(attempts=1)
    outer, inner = make_local_stack(*layers), make_local_stack(*layers)
    with pytest.raises(openai.InternalServerError):
        ask(outer.wrap(inner.wrap(provider.openai())))
    assert provider.count("b") == 1
