import pytest

from resilience import RateLimit, RateLimitExceededError, Usage, context


def caller(stack):
    @stack(estimate=Usage(input_tokens=10, output_tokens=5))
    def call(model="gpt-4o"):
        return "ok"

    return call


def seen(entries):
    return [(each.name, each.scope, each.limit, each.used) for each in entries]


def test_status_follows_the_rolling_minute(make_stack, clock):
    overrides = {"model": {"gpt-4o": {"rpm": 7}}}
    stack = make_stack(RateLimit(rpm=5, concurrent=2, overrides=overrides), clock=clock)
    call = caller(stack)
    call()
    clock.advance(40)
    call()
    assert seen(stack.limits.status()) == [
        ("rpm", {"model": "*"}, 5, 0),
        ("concurrent", {"model": "*"}, 2, 0),
        ("rpm", {"model": "gpt-4o"}, 7, 2),
        ("concurrent", {"model": "gpt-4o"}, 2, 0),
    ]
    clock.advance(21)
    for _ in range(2):
        assert stack.limits.status(model="gpt-4o")[0].used == 1


def test_one_scope_wins_over_each_and_other_counters_keep_their_limits(make_stack, clock):
    tenants, everyone = RateLimit(rpm=1, per="tenant", max_wait=0), RateLimit(rpm=2, per=())
    stack = make_stack(tenants, everyone, clock=clock)
    assert stack.limits.set(rpm=1000) == {}
    stack.limits.set(rpm=2, per="tenant")
    stack.limits.set(rpm=3, tenant="acme")
    call = caller(stack)
    for tenant, allowed in (("acme", 3), ("globex", 2)):
        with context(tenant=tenant):
            for _ in range(allowed):
                call()
            with pytest.raises(RateLimitExceededError):
                call()


async def test_limits_are_set_and_unset_one_by_one_and_logged(make_stack):
    stack = make_stack(RateLimit(rpm=5, tpm=500))
    await stack.limits.aset(rpm=1, model="openai/gpt-4o", reason="incident")
    await stack.limits.aset(tpm=2, model="gpt-4o")
    assert [each.limit for each in await stack.limits.astatus(model="gpt-4o")] == [1, 2]
    assert await stack.limits.aunset("rpm", model="gpt-4o")
    assert not await stack.limits.aunset("rpm", model="gpt-4o")
    assert [each.limit for each in await stack.limits.astatus(model="gpt-4o")] == [5, 2]
    assert [(each.action, each.reason) for each in await stack.aaudit()] == [
        ("limits unset", None),
        ("limits set", None),
        ("limits set", "incident"),
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"rpm": -1}, {"rpm": None}, {"rpm": 1, "tenant": "a"}, {"rpm": 1, "rmp": 2}],
)
def test_a_setting_that_would_bind_nothing_is_refused(make_local_stack, options):
    with pytest.raises(ValueError):
        make_local_stack(RateLimit(rpm=5)).limits.set(**options)
