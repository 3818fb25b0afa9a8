"""Builds each section of a file with the classes that code uses, which check it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

from budgets.budget import Budget
from budgets.options import suggest
from budgets.price import Price
from budgets.prices import Prices
from budgets.usage import Usage
from resilience.config.values import as_table, duration, options, typed
from resilience.core.route import Target
from resilience.gates.breaker import Breaker
from resilience.gates.rate_limit import RateLimit
from resilience.history.options import History
from resilience.middleware.cache import Cache
from resilience.middleware.fallback import Fallback
from resilience.middleware.retry import Retry
from resilience.middleware.timeout import Timeout
from resilience.telemetry.alerts import Slack, Webhook

_QUOTE_DOTS = 'In TOML, put quotes around a name that has a dot: "gpt-4.1".'


def check_keys(table: dict[str, Any], known: Iterable[str], hint: str = "") -> dict[str, Any]:
    names = list(known)
    for key in table:
        if key not in names:
            advice = hint if hint and str(key)[:1].isdigit() else suggest(str(key).lower(), names)
            raise ValueError(f"there is no key {key!r:.80}. {advice}")
    return table


def _fallback(given: Any) -> Fallback:
    table = given if isinstance(given, dict) else {"models": given}
    for key in table:
        if re.search(r"[-/\d]", str(key)):
            raise ValueError(f"put the fallbacks of one model, such as {key!r:.80}, in `chains`.")
    check_keys(table, ("models", "chains", "safety"))
    chains = dict(as_table(table.get("chains", {})))
    if "models" in table:
        chains["*"] = table["models"]
    targets = {model: [_target(each) for each in listed(chain)] for model, chain in chains.items()}
    return Fallback(targets, safety=_switch(table.get("safety", False)))


def _target(given: Any) -> Target:
    if not isinstance(given, dict):
        if isinstance(given, str) and "," in given:
            raise ValueError('give several models as a list: ["gpt-4o", "gpt-4o-mini"].')
        return Target(given)
    check_keys(given, ("model", "params"), _QUOTE_DOTS)
    return Target(given.get("model", ""), params=given.get("params"))


LAYERS: dict[str, Callable[[Any], Any]] = {
    "timeout": lambda table: Timeout(**options(table, Timeout.model_fields)),
    "cache": lambda table: Cache(**options(table, ("ttl",))),
    "fallback": _fallback,
    "retry": lambda table: Retry(**options(table, ("base", "max_delay"))),
    "breaker": lambda table: Breaker(**options(table, ("within", "cooldown"))),
    "rate_limit": lambda table: RateLimit(**options(table, ("max_wait",))),
    "budget": lambda table: Budget(**options(table)),
}
"""Outermost first, whatever their order in the file."""

EXAMPLES = {
    "timeout": 'total = "30s"',
    "cache": 'ttl = "1h"',
    "retry": "attempts = 3",
    "breaker": "errors = 5",
    "rate_limit": "rpm = 500",
    "budget": "daily = 100",
    "alerts": 'slack = "${SLACK_WEBHOOK_URL}"',
}
DESTINATIONS = {"slack": Slack, "webhook": Webhook}


def price(given: Any) -> Price | str:
    if isinstance(given, str):
        return given
    table = options(check_keys(as_table(given), (f.name for f in fields(Price)), _QUOTE_DOTS))
    if not table.keys() >= {"input", "output"}:
        raise ValueError("a price needs `input` and `output`, in USD per million tokens.")
    tiers = as_table(table.pop("above", {})).items()
    return Price(**table, above={typed(start): price(tier) for start, tier in tiers})  # type: ignore[misc]


def checked_prices(prices: dict[str, Any]) -> dict[str, Any]:
    Prices(prices)
    return prices


def alert(given: Any) -> Any:
    table = dict(as_table(given))
    named = [kind for kind in DESTINATIONS if kind in table]
    if len(named) != 1:
        raise ValueError('give each alert one of slack = "URL" and webhook = "URL".')
    where = table.pop(named[0])
    table |= where if isinstance(where, dict) else {"url": where}
    return DESTINATIONS[named[0]](**options(table, ("duration_above", "timeout")))


def _history(given: Any) -> Any:
    if isinstance(given, dict):
        return History(**options(given))
    switch = typed(given)
    return (None if switch else False) if isinstance(switch, bool) else _text(given)


def _switch(given: Any) -> bool:
    if not isinstance(switch := typed(given), bool):
        raise ValueError("expected true or false.")
    return switch


def _estimate(table: Any) -> Usage:
    return Usage(**options(check_keys(as_table(table), Usage.__annotations__))).checked()


def _text(value: Any) -> str:
    if type(value) not in (str, int) or value == "":
        raise ValueError('expected text that is not empty, as in key = "value".')
    return str(value)


SETTINGS: dict[str, Callable[[Any], Any]] = {
    "store": _text,
    "namespace": _text,
    "history": _history,
    "estimate": _estimate,
    "agents": as_table,
    "store_timeout": lambda value: duration("store_timeout", value),
    "lease": lambda value: duration("lease", value),
    "allowance": typed,
    "background": _switch,
    "max_label_values": typed,
}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
