"""What the store keeps does not grow for ever."""

import contextlib
import re
import time

import openai

from resilience import Breaker, Budget, Cache, RateLimit, RefusedError, Retry, context
from resilience.testing import Reply
from tests.calls import DIMES, ask, dime
from tests.store.helpers import call_in_flight, spender

PERMANENT = re.compile(r"b:\w+:total:.*(?<!:old)|limits|opened|steered|audit")


def test_every_key_that_can_go_stale_expires(server, provider, stack_on):
    stack = stack_on(
        server.url,
        Cache(),
        Retry(attempts=1),
        Breaker(errors=1),
        RateLimit(rpm=99, concurrent=9, per="tenant"),
        Budget(hourly=0.5, monthly=9, total=9, per="tenant", on_store_error="allow"),
        Budget(daily=99, unit="calls", on_store_error="allow"),
        alerts=[lambda alert: None],
        lease=0.2,
        store_timeout=0.5,
        **DIMES,
    )
    client = stack.wrap(provider.openai())
    provider.always(dime())
    provider.always("b", Reply(status=503))
    provider.always("c", Reply(status=401))
    with context(tenant="acme"):
        spender(stack)()
        server.client().flushall()
        with stack.run("job", max_cost=1):
            for seed, model in enumerate("bcaaaaa"):
                with contextlib.suppress(openai.APIError, RefusedError):
                    ask(client, model, seed=seed, temperature=0)
                time.sleep(0.03)
    stack.budgets.reset()
    stack.budgets.set("daily", 5, unit="calls")
    stack.breakers.open("b")
    server.freeze()
    with context(tenant="other"):
        spender(stack)()
    server.thaw()
    with call_in_flight(dying := stack_on(server.url, Budget(weekly=1), lease=0.05)):
        dying.close()
        time.sleep(0.06)
        stack.budgets.status()
        stack.close()
        with server.client(decode_responses=True) as admin:
            lives = {key.partition("}:")[2]: admin.ttl(key) for key in admin.scan_iter()}

    assert {"b", "c", "p", "r", "w", "workers", "notices"} <= {key.split(":")[0] for key in lives}
    assert [key for key, life in lives.items() if life == -1 and not PERMANENT.fullmatch(key)] == []
