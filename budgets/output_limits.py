"""The most tokens that a model can write, from the list that litellm ships."""

import json
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from budgets.names import prefix_of, spellings


@cache
def output_limits() -> dict[str, int]:
    """Read as a file, because importing litellm takes seconds."""
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        return {}
    path = Path(spec.origin).with_name("model_prices_and_context_window_backup.json")
    rows = json.loads(path.read_bytes(), object_hook=_limit_or_alias)
    limits = {name: rows.get(row) if isinstance(row, str) else row for name, row in rows.items()}
    return {name: limit for name, limit in limits.items() if type(limit) is int and limit > 0}


def _limit_or_alias(row: dict[str, Any]) -> Any:
    """Shrinks each model's row as it is parsed, so that the whole list is never in memory."""
    if "litellm_provider" in row or "alias_of" in row:
        limit = row.get("max_output_tokens")
        return limit if type(limit) is int else row.get("alias_of")
    return row


@lru_cache(maxsize=4096)
def max_output(provider: str, model: str) -> int | None:
    limits = output_limits()
    provider = provider or prefix_of(model)
    names = spellings(provider, model)
    for name in (*(f"{provider}/{name}" for name in names), *names):
        if name in limits:
            return limits[name]
    return None
