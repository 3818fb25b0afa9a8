"""What `resilience doctor` checks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from budgets.prices import Prices
from resilience.config.problems import ConfigError
from resilience.core.errors import StoreUnavailableError
from resilience.middleware.fallback import Fallback
from resilience.ops.invocation import Invocation
from resilience.stack import Stack

# Through a script, it is the very server that holds the namespace which answers.
_REDIS_INFO = "return call('INFO', 'memory') .. call('INFO', 'persistence')"
_WRITE = "call('SET', prefix .. 'doctor', '1', 'PX', '1000')"


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def diagnose(given: Invocation, models: Sequence[str]) -> Iterator[Check]:
    named = list(models)
    prices = None
    if given.has_config:
        try:
            with Stack.from_file(given.config) as stack:
                prices, layers = stack._setup.prices, stack._setup.settings.layers
        except ConfigError as error:
            yield Check("config", "failed", str(error))
        else:
            names = " > ".join(type(each).__name__ for each in layers) or "no layers"
            yield Check("config", "ok", names)
            for fallback in (each for each in layers if isinstance(each, Fallback)):
                named += [*fallback.chains.keys() - {"*"}, *(t.model for t in fallback.targets)]
    seen: list[str] = []
    try:
        yield from _store(given)
        seen = [each.model for each in given.reader.breakers.status() if each.endpoint]
    except ConfigError:
        pass  # It is reported above.
    except (StoreUnavailableError, ValueError) as error:
        yield Check("store", "failed", str(error))
    for model in dict.fromkeys(named + seen):
        yield _price(model, prices or Prices(), is_named=model in named)


def _store(given: Invocation) -> Iterator[Check]:
    namespace = given.target
    if given.store_is_missing:
        yield Check("store", "warning", f"{namespace.store.name} does not exist yet.")
        return
    if namespace.store.name.startswith("memory:"):
        yield Check("store", "warning", "memory:// is private to each process, and ends with it.")
        return
    namespace.execute(_WRITE)
    began = time.perf_counter()
    ahead = namespace.now() - time.time()
    took = (time.perf_counter() - began) * 1000
    yield Check("store", "ok", f"{namespace.store.name} takes writes; {took:.1f} ms a request.")
    if abs(ahead) > 5:
        yield Check("clock", "warning", f"The store's clock is {ahead:+,.0f} s from this host's.")
    if given.declared("budget") or given.declared("rate_limit") or given.stack.breakers.status():
        yield Check("namespace", "ok", f"Workers have used {namespace.name!r}.")
    else:
        yield Check("namespace", "warning", f"No worker has been seen in {namespace.name!r}.")
    if not namespace.store.name.startswith("sqlite:"):
        yield from _redis(given)


def _redis(given: Invocation) -> Iterator[Check]:
    try:
        lines = given.target.execute(_REDIS_INFO).splitlines()
    except StoreUnavailableError:
        lines = []  # Some servers let no one run INFO.
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    policy = info.get("maxmemory_policy")
    if policy == "noeviction":
        yield Check("eviction", "ok", "Redis evicts nothing.")
    elif policy is None:
        yield Check("eviction", "warning", "Redis would not say. Check that it has noeviction.")
    else:
        yield Check(
            "eviction",
            "warning" if info.get("maxmemory") == "0" else "failed",
            f"Under {policy}, Redis may forget spend. Set maxmemory-policy to noeviction.",
        )
    if info.get("aof_enabled") == "1":
        yield Check("persistence", "ok", "Redis keeps an append-only file.")
    else:
        state = "has no" if "aof_enabled" in info else "would not say if it has an"
        yield Check(
            "persistence",
            "warning",
            f"Redis {state} append-only file, so a restart may lose spend. Set appendonly to yes.",
        )


def _price(model: str, prices: Prices, *, is_named: bool) -> Check:
    if found := prices.describe(model):
        return Check("price", "ok", f"{model}, from {found.source}")
    if is_named:
        return Check("price", "failed", f"{model} has no known price. Add it to `prices`.")
    return Check("price", "warning", f"{model} is in use, and has no price unless in your code.")
