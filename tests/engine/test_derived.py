from decimal import Decimal

import pytest

from resilience import Budget, BudgetExceededError, Retry, Usage, last_call
from resilience.testing import Reply

HI = [{"role": "user", "content": "Hi"}]


def ask(client):
    return client.chat.completions.create(model="gpt-4o", messages=HI, max_tokens=5)


def test_a_derived_stack_keeps_the_budgets_and_stands_in_for_its_base(
    make_local_stack, provider, clock
):
    seen = []
    base = make_local_stack(
        Retry(attempts=4), Budget(total=2, unit="calls"), clock=clock, sinks=[seen.append]
    )
    client = base.with_layers(Retry(attempts=2)).wrap(provider.openai())
    provider.script(Reply(status=500), Reply(status=500))
    with base.run("job"), pytest.raises(Exception, match="500"):
        ask(client)
    assert provider.count() == 2

    ask(client)
    with pytest.raises(BudgetExceededError):
        ask(client)
    base.flush()
    assert sum(getattr(each, "kind", "model") == "model" for each in seen) == 3
    with pytest.raises(ValueError, match="cannot add a Budget"):
        base.with_layers(Budget(daily=1))


def test_a_quote_is_what_the_request_holds(make_local_stack, provider):
    stack = make_local_stack(Budget(daily=100))
    for options in ({}, {"max_tokens": 50}):
        quote = stack.quote("gpt-4o", HI, **options)
        stack.completion("gpt-4o", HI, **options)
        assert quote == last_call().attempts[0].held > last_call().total_cost
    assert stack.quote("openai/unheard-of", HI) is None


def test_a_part_has_less_of_its_runs_money_and_lists_its_calls(make_stack, provider):
    stack = make_stack(estimate=Usage(input_tokens=10, output_tokens=5))
    client, each = stack.wrap(provider.openai()), Decimal("0.000075")
    with stack.run("job", max_cost=3 * each) as run:
        ask(client)
        with run.part(max_cost=2 * each, timeout=5) as part:
            ask(client)
            with pytest.raises(BudgetExceededError):
                ask(client)
        ask(client)

    assert [call.status for call in part.calls] == ["success", "error"]
    assert {call.parent_id for call in part.calls} == {run.record.id}
    assert run.spent == 3 * each
