"""What `stack.doctor()` checks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from budgets.prices import Prices
from resilience.core.errors import StoreUnavailableError
from resilience.engine.setup import Setup
from resilience.middleware.fallback import Fallback
from resilience.store.namespace import Namespace

_SQLITE = "sqlite:///"
# Through a script, it is the very server that holds the namespace which answers.
_REDIS_INFO = "return call('INFO', 'memory') .. call('INFO', 'persistence')"
_WRITE = "call('SET', prefix .. 'doctor', '1', 'PX', '1000')"


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def is_missing(namespace: Namespace) -> bool:
    """Whether the store is a file that the first script would create."""
    name = namespace.store.name
    return name.startswith(_SQLITE) and not Path(name.removeprefix(_SQLITE)).exists()


def diagnose(setup: Setup, models: Sequence[str]) -> Iterator[Check]:
    named, seen = [*models, *fallback_models(setup.settings.layers)], []
    if is_missing(setup.namespace):
        yield Check("store", "warning", f"{setup.namespace.store.name} does not exist yet.")
    else:
        try:
            seen = [each.model for each in setup.breakers.status() if each.endpoint]
            yield from _store(setup.namespace, has_traffic=bool(seen))
        except StoreUnavailableError as error:
            yield Check("store", "failed", str(error))
    for model in dict.fromkeys(named + seen):
        yield _price(model, setup.prices, is_named=model in named)


def fallback_models(layers: Sequence[object]) -> Iterator[str]:
    for fallback in (each for each in layers if isinstance(each, Fallback)):
        yield from (model for model in fallback.chains if model != "*")
        yield from (target.model for target in fallback.targets)


def _store(namespace: Namespace, *, has_traffic: bool) -> Iterator[Check]:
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
    if has_traffic or namespace.declared("budget") or namespace.declared("rate_limit"):
        yield Check("namespace", "ok", f"Workers have used {namespace.name!r}.")
    else:
        yield Check("namespace", "warning", f"No worker has been seen in {namespace.name!r}.")
    if not namespace.store.name.startswith(_SQLITE):
        yield from _redis(namespace)


def _redis(namespace: Namespace) -> Iterator[Check]:
    try:
        lines = namespace.execute(_REDIS_INFO).splitlines()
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
