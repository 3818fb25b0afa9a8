"""Labels: the names and values that say whose a call is, and their form in keys."""

import re
from collections.abc import Mapping
from enum import Enum
from urllib.parse import quote, unquote

from budgets.prices import bare_name

MAX_LABELS = 32
MAX_NAME_LENGTH = 64
MAX_VALUE_LENGTH = 512

NO_SCOPE = "-"

_is_name = re.compile(rf"[A-Za-z_][A-Za-z0-9_.-]{{0,{MAX_NAME_LENGTH - 1}}}").fullmatch
_is_plain = re.compile(r"[A-Za-z0-9_.~/-]*").fullmatch


def label_name(name: object) -> str:
    if not isinstance(name, str) or not _is_name(name):
        raise ValueError(
            f"{name!r:.80} is not a label name. Use up to {MAX_NAME_LENGTH} letters, digits, "
            "'_', '.' and '-', starting with a letter or '_'."
        )
    return name


def label_value(name: str, value: object) -> str:
    """Values are text, so that tenant=42 in code and tenant=42 at a prompt are one tenant."""
    if type(value) is not str:
        # An object's default text has its address in it, which would give each call a new budget.
        if type(value).__str__ is object.__str__ and not isinstance(value, int | float):
            raise TypeError(
                f"The label {name!r} must be text, a number or an id, not {type(value).__name__}."
            )
        value = str(value.value if isinstance(value, Enum) else value)
    if len(value) > MAX_VALUE_LENGTH:
        raise ValueError(
            f"The label {name!r} has {len(value):,} characters; the most is {MAX_VALUE_LENGTH}."
        )
    return bare_name(value) if name == "model" else value


def as_labels(given: Mapping[str, object]) -> dict[str, str]:
    return {label_name(name): label_value(name, value) for name, value in given.items()}


def escape(text: str) -> str:
    """Text with nothing left in it that means something in a key or a script's argument."""
    plain = (text.isalnum() and text.isascii()) or _is_plain(text)
    return text if plain else quote(text, errors="surrogatepass")


def unescape(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def scope_text(labels: Mapping[str, str]) -> str:
    return ",".join(f"{name}={escape(labels[name])}" for name in sorted(labels)) or NO_SCOPE


def parse_scope(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(",") if pair != NO_SCOPE)
    return {name: unescape(value) for name, _, value in pairs}


def show_scope(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in labels.items())
