"""Writes calls as JSON Lines or CSV, a row a call."""

import csv
import json
from collections.abc import Iterable
from typing import Any, Literal, TextIO

from pydantic_core import to_json

from resilience.history.stored import StoredCall

ExportFormat = Literal["jsonl", "csv"]

_LABELS = ("tenant", "agent", "version")
_COLUMNS = (
    *("id", "started_at", "status", *_LABELS, "model", "chosen_model", "total_cost"),
    *("input_cost", "output_cost", "cost_estimated", "input_tokens", "output_tokens"),
    *("cached_tokens", "total_tokens", "duration_ms", "time_to_first_token_ms", "attempts"),
    *("used_fallback", "fallback_reason", "streaming", "cache_hit", "finish_reason", "tool_calls"),
    *("error_class", "error_kind", "error", "parent_id", "root_id", "labels", "parameters"),
    "metadata",
)
_CONTENT = ("request", "reply")


def export(calls: Iterable[StoredCall], file: TextIO, format: ExportFormat, content: bool) -> int:
    if format not in ("jsonl", "csv"):
        raise ValueError(f'format must be "jsonl" or "csv", not {format!r}.')
    extra = _CONTENT if content else ()
    table = csv.writer(file)
    if format == "csv":
        table.writerow(_COLUMNS + extra)
    count = 0
    for count, call in enumerate(calls, 1):  # noqa: B007
        row = call.to_dict()
        row |= {name: call.labels.get(name) for name in _LABELS}
        row |= {name: getattr(call, name) for name in extra}
        if format == "csv":
            row["attempts"] = len(call.attempts)
            table.writerow([_cell(row[name]) for name in _COLUMNS + extra])
        else:
            # As ASCII, since some readers end a line at Unicode's separators too.
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
    return count


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return to_json(value).decode() if value else None
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
