import json
import pickle
from decimal import Decimal, localcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from budgets.money import from_attos, show, to_attos, usd
from budgets.usage import Usage


@pytest.mark.parametrize("number", [0.1, "0.1", Decimal("0.10")])
def test_a_number_means_what_was_written(number):
    assert usd(number) == Decimal("0.1")


@pytest.mark.parametrize(
    "number", [True, -7, float("nan"), float("inf"), "sNaN", "five", None, [1], "1e999999"]
)
def test_what_is_no_amount_is_refused_by_name(number):
    with pytest.raises(ValueError, match="daily must be"):
        usd(number, "daily")


@given(st.integers(0, 10**40))
def test_attodollars_survive_any_decimal_context(attos):
    with localcontext(prec=3):
        amount = from_attos(attos)
        assert to_attos(amount) == attos
        assert "E" not in f"{amount} {amount!s}"
        assert pickle.loads(pickle.dumps(amount)) == amount


def test_a_tiny_amount_does_not_become_zero():
    assert to_attos(Decimal("1e-30")) == 1


@pytest.mark.parametrize(
    ("amount", "shown"),
    [
        ("0", "$0.00"),
        ("0.00608", "$0.0061"),
        ("0.5", "$0.50"),
        ("12.5", "$12.50"),
        ("-1234.567", "-$1,234.57"),
        ("0.00000015", "$0.00000015"),
    ],
)
def test_show(amount, shown):
    assert show(Decimal(amount)) == shown


def test_usages_add_up():
    total = Usage(10, 5, cached_tokens=4, web_searches=1) + Usage(1, 2, service_tier="flex")
    assert total == Usage(11, 7, cached_tokens=4, web_searches=1, service_tier="flex")


def test_a_sum_states_a_cost_only_when_it_covers_all():
    stated = Usage(1, 1, cost=Decimal("0.25"))
    assert (stated + stated).cost == Decimal("0.5")
    assert (Usage() + stated).cost == Decimal("0.25")
    assert (stated + Usage(1, 1)).cost is None


def test_usage_goes_into_json_and_pickle():
    usage = Usage(3, 0, cost=Decimal("0.5"), extras=(("advisor", Usage(1, 2)),))
    assert pickle.loads(pickle.dumps(usage)) == usage
    assert json.loads(json.dumps(usage.to_dict())) == {
        "input_tokens": 3,
        "output_tokens": 0,
        "cost": "0.5",
        "extras": [{"model": "advisor", "input_tokens": 1, "output_tokens": 2}],
    }


def test_checking_settles_the_types():
    usage = Usage(input_tokens=1e3, cost=0.1).checked()
    assert (type(usage.input_tokens), usage.cost) == (int, Decimal("0.1"))


@pytest.mark.parametrize(
    "wrong",
    [
        {"input_tokens": -1},
        {"input_tokens": 1.5},
        {"input_tokens": True},
        {"output_tokens": float("nan")},
        {"output_tokens": None},
        {"web_searches": "2"},
        {"cost": -1},
        {"service_tier": 1},
        {"cached_tokens": 5},
    ],
)
def test_checking_names_what_is_wrong(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Usage(**wrong).checked()
