import pytest

from resilience import RateLimit, RateLimitExceededError


@pytest.mark.parametrize(
    "words", ["rpm 1 model=gpt-4o", "gpt-4o --rpm 1", "--model gpt-4o rpm=1", "--rpm 1"]
)
def test_set_binds_a_running_stack(run, make_stack, ask, words):
    stack = make_stack(RateLimit(rpm=100, tpm=1000, max_wait=0))
    ask(stack)
    assert run("limits", "set", *words.split()).code == 0
    with pytest.raises(RateLimitExceededError):
        ask(stack)
    rows = run("limits", "status", "gpt-4o", "--json").json
    assert [(r["name"], r["limit"], r["used"], r["set_by_hand"]) for r in rows] == [
        ("rpm", 1, 1, True),
        ("tpm", 1000, 15, False),
    ]
    assert "*1" in run("limits", "status").out


@pytest.mark.parametrize("words", ["rpm -1", "rpm 1.5", "rmp 5", "rpm 5 tenant=acme", "gpt-4o"])
def test_mistakes(run, make_stack, ask, words):
    stack = make_stack(RateLimit(rpm=100))
    ask(stack)
    assert run("limits", "set", *words.split()).code == 2
    assert stack.audit() == []


def test_a_star_is_each_model_as_status_shows_it(run, make_stack, ask):
    stack = make_stack(RateLimit(rpm=100, max_wait=0))
    ask(stack)
    assert run("limits", "set", "rpm", "1", "model=*").err == ""
    with pytest.raises(RateLimitExceededError):
        ask(stack)
    assert run("limits", "unset", "model=*").code == 0
    assert ask(stack).status == "success"


def test_a_model_with_no_traffic_is_queried(run, make_stack, ask):
    ask(make_stack(RateLimit(rpm=100)))
    assert run("limits", "set", "gpt-4o", "rpm", "5").err == ""
    assert "spelt right" in run("limits", "set", "gpt4o", "rpm", "5").err
