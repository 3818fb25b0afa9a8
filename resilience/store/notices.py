"""Reads what the scripts announce: "id kind scope name=value ..."."""

from datetime import UTC, datetime
from typing import Any

from budgets.labels import parse_scope, unescape
from budgets.ledger import from_units
from resilience.core.events import Notice


def parse_notice(entry: str, namespace: str) -> Notice:
    number, kind, scope, *pairs = entry.split()
    details: dict[str, Any] = dict(pair.split("=", 1) for pair in pairs)
    labels = parse_scope(details.pop("only", "-")) | parse_scope(scope)
    for name, text in details.items():
        if name in ("spent", "unconfirmed", "limit"):
            details[name] = from_units(details["unit"], text)
        elif name in ("resets_at", "until"):
            details[name] = datetime.fromtimestamp(float(text), UTC) if float(text) else None
        else:
            details[name] = float(text) if name == "level" else unescape(text)
    return Notice(kind, int(number) / 1e6, namespace, labels, details, shared=True)
