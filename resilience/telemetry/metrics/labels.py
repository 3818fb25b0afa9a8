"""Keeps the number of values that a label takes within a bound."""

import json
from pathlib import Path

from resilience.telemetry.metrics.instruments import lock, shared_folder

OTHER = "other"
MAX_LENGTH = 200

_ranks: dict[tuple[str, str], dict[str, int]] = {}
"""For each namespace and label, its values in the order in which they were first seen."""


def printable(value: str) -> str:
    """Text that a scrape can encode: one lone surrogate would fail all of it."""
    return value.encode(errors="replace").decode()


def bounded(namespace: str, label: str, value: str, limit: int) -> str:
    """The value if it is among the label's first `limit`, else "other"."""
    value = printable(value[:MAX_LENGTH])
    with lock:
        ranks = _ranks.setdefault((namespace, label), {})
        if value not in ranks and len(ranks) < limit:
            if (folder := shared_folder()) is None:
                ranks[value] = len(ranks)
            else:
                _agree(Path(folder, "resilience_labels_1.jsonl"), [namespace, label, value])
        return value if ranks.get(value, limit) < limit else OTHER


def _agree(path: Path, claim: list[str]) -> None:
    """Workers rank values by the order of one shared file, so the bound holds for their sum."""
    with path.open("a") as file:
        file.write(json.dumps(claim) + "\n")
    for line in path.read_text().split("\n")[:-1]:
        namespace, label, value = json.loads(line)
        ranks = _ranks.setdefault((namespace, label), {})
        ranks.setdefault(value, len(ranks))
