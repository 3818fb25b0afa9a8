"""Turns a file into plain values, within limits of size and nesting."""

import tomllib
from pathlib import Path
from typing import Any

MAX_BYTES = 4_000_000
MAX_DEPTH = 32
MAX_VALUES = 500_000

TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep."


def load(path: Path) -> dict[str, Any]:
    """The file's table, or a `ValueError` that quotes none of its values."""
    kind = path.suffix.lower()
    if kind not in (".toml", ".yaml", ".yml"):
        raise ValueError("the name must end in .toml, .yaml or .yml.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes.")
    try:
        table = _toml(data) if kind == ".toml" else _yaml(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    # A file that was cut to nothing must not become a stack with no budget.
    if not table:
        raise ValueError("it is empty.")
    if not isinstance(table, dict):
        raise ValueError("it must hold keys with values, such as `store` and `budget`.")
    _check_size(table)
    return table


def _toml(data: bytes) -> Any:
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("TOML must be saved as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        repeated = "twice" in str(error) or "overwrite" in str(error)
        hint = " Give each key once; for several budgets write [[budget]] above each." * repeated
        raise ValueError(f"it is not valid TOML: {error}.{hint}") from None


def _yaml(data: bytes) -> Any:
    from resilience.config.yaml_reader import read_yaml

    return read_yaml(data)


def _check_size(table: dict[str, Any]) -> None:
    """YAML's aliases can make a small file stand for a huge value, or an endless one."""
    waiting: list[tuple[Any, int]] = [(table, 1)]
    count = 0
    while waiting:
        value, depth = waiting.pop()
        count += len(value)
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if count > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values.")
        items = value.values() if isinstance(value, dict) else value
        waiting += [(item, depth + 1) for item in items if isinstance(item, dict | list)]
