"""Reads single values: variables from the environment, numbers, shares and durations."""

import os
import re
from collections.abc import Collection
from typing import Any

from resilience.config.durations import parse_duration

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?")
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://[^\s'\"]+")
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "unlimited")),
}
_SHORTEST_SECRET = 6


class Environment:
    """Fills in `${NAME}` and `${NAME:-default}`, and keeps what it filled in out of messages."""

    def __init__(self) -> None:
        self._used: dict[str, str] = {}

    def fill(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        if not isinstance(value, str):
            return value
        # Taken as it stands, "$SECRET" would be a secret that anyone can guess.
        if re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", value):
            raise ValueError("write a variable with braces, as in ${NAME}.")
        return _VARIABLE.sub(self._value_of, value)

    def hide(self, message: str) -> str:
        for value in sorted(self._used, key=len, reverse=True):
            # A message may quote a value with escapes, or cut short.
            start = re.escape(repr(value)[1:-1][:20])
            whole = re.escape(value) if len(value) >= _SHORTEST_SECRET else f"(?<='){start}(?=')"
            quoted = f"(?<=['\"]){start}[^'\" ]*" if len(value) >= _SHORTEST_SECRET else whole
            message = re.sub(f"{whole}|{quoted}", f"${{{self._used[value]}}}", message)
        return _URL.sub(
            lambda url: url[0] if url[0].rstrip(",.")[-1] == "/" else "<a URL>", message
        )

    def _value_of(self, found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        if not (name := found["name"]):
            raise ValueError("write a variable as ${NAME} or ${NAME:-default}, or $${ for a ${.")
        if value := os.environ.get(name, "").strip():
            self._used[value] = name
            return value
        if found["default"] is None:
            raise ValueError(f"the environment variable {name} is not set, or is empty.")
        return found["default"]


def bare_number(text: str) -> str:
    """An amount without its dollar sign or thousands separators. Other text stays as it is."""
    amount = re.fullmatch(r"\$?([1-9]\d{0,2}(?:,\d{3}){1,9}(?:\.\d+)?|[\d.]+)", text)
    return amount[1].replace(",", "") if amount else text


def typed(value: Any) -> Any:
    """What text such as "5", "80%" or "false" means. The environment has only text to give."""
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    value = bare_number(value)
    if re.fullmatch(r"-?\d{1,30}(_\d{3}){0,9}", value):
        return int(value)
    if number := re.fullmatch(r"(-?\d*\.?\d{1,30}(?:[eE][-+]?\d{1,2})?)( ?%)?", value[:80]):
        return float(number[1]) / (100 if number[2] else 1)
    return _WORDS.get(value.lower(), value)


def duration(name: str, value: Any) -> Any:
    value = typed(value)
    try:
        return parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


_OVERRIDES = "overrides.plan.pro.daily = 50: a label, its value and an option"
_TEXT = (
    *("per", "only", "url", "secret", "events", "version", "ignore_labels"),
    *("redact_fields", "redact_patterns", "placeholder"),
)


def options(table: Any, durations: Collection[str] = ()) -> dict[str, Any]:
    """A table as the keyword arguments of one of our classes."""
    read: dict[str, Any] = {}
    for name, value in as_table(table).items():
        if value == "":
            raise ValueError(f"{name} has no value. Give it one, or leave it out.")
        if name == "overrides":
            read[name] = {
                label: {
                    key: options(as_table(each, _OVERRIDES), durations)
                    for key, each in as_table(by_value, _OVERRIDES).items()
                }
                for label, by_value in as_table(value, _OVERRIDES).items()
            }
        elif name in durations:
            read[name] = duration(name, value)
        else:
            read[str(name)] = value if name in _TEXT else typed(value)
    return read


def as_table(value: Any, example: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        kind = {str: "text", list: "a list", type(None): "nothing"}.get(type(value), "one value")
        advice = f" Write it as in {example}." if example else ""
        raise ValueError(f"expected a table of keys and values, and found {kind}.{advice}")
    return value
