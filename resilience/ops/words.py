"""Reads the free words of a command: `daily 50 tenant=acme`, or `--daily 50 --tenant acme`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Annotated, Any

import typer

from budgets.labels import as_labels
from resilience.config.values import bare_number

FREE_WORDS = {"ignore_unknown_options": True}
"""The `context_settings` under which any `--label value` reaches `Words`."""

Labels = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME=VALUE]...", help="Labels, such as tenant=acme."),
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the audit log.")]
By = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who, for the audit log. By default, user@host.")
]
Per = Annotated[
    list[str] | None,
    typer.Option(metavar="LABEL", help="For each value of this label, such as each tenant."),
]

_OPTIONS = ("reason", "by", "per", "unit", "unconfirmed_only")
_FILLERS = ("scope", "label", "period", "limit", "amount")
"""Options whose values say by themselves what they are."""
_is_amount = re.compile(r"[-$]?[\d.]").match


@dataclass
class Words:
    limits: dict[str, str | None] = field(default_factory=dict)
    """The periods or rate limits that were named, each with its amount if it has one."""
    labels: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Sequence[str] | None, limits: Collection[str]) -> "Words":
        words, rest = cls(), list(given or ())
        loose: list[str] = []  # amounts that do not follow their limit's name
        while rest:
            word = rest.pop(0)
            name, has_value, value = word.removeprefix("--").partition("=")
            is_option = word.startswith("--")
            if (limit := name.replace("-", "_").lower()) in limits:
                follows = not has_value and rest and _is_amount(rest[0])
                _add(words.limits, limit, rest.pop(0) if follows else value or None)
            elif is_option and name in _FILLERS and (has_value or rest):
                rest[:0] = [value] if has_value else []
            elif has_value or (is_option and rest and not rest[0].startswith("--")):
                _add(words.labels, name, value if has_value else rest.pop(0))
            elif _is_amount(word):
                loose.append(word)
            else:
                raise ValueError(_not_understood(word, limits))
        if loose:
            if len(loose) > 1 or [*words.limits.values()] != [None]:
                raise ValueError(f"Say which limit {loose[-1]} is for: {', '.join(limits)}.")
            words.limits = dict.fromkeys(words.limits, loose[0])
        for name, value in words.labels.items():
            if name in _OPTIONS:
                raise ValueError(f"{name} is not a label. If this command has it, it is --{name}.")
            if not value:  # most likely an unset shell variable
                raise ValueError(f"The label {name} has no value.")
        words.labels = as_labels(words.labels)
        return words

    def amounts(self, example: str) -> dict[str, str]:
        """Each limit's amount, without a dollar sign or thousands separators."""
        if not self.limits or None in self.limits.values():
            raise ValueError(f"Give a limit and its amount, as in `resilience {example}`.")
        return {name: bare_number(str(text)) for name, text in self.limits.items()}

    def only_name(self) -> str | None:
        """The one period that was named, if any."""
        if len(self.names()) > 1:
            raise ValueError(f"Name one of {' and '.join(self.limits)}.")
        return next(iter(self.limits), None)

    def names(self) -> list[str]:
        if any(self.limits.values()):
            raise ValueError("This command takes no amount. To change a limit, use `set`.")
        return list(self.limits)


def label_names(per: Sequence[str] | None) -> list[str]:
    return [name.strip() for names in per or () for name in names.split(",")]


def _add(table: dict[str, Any], name: str, value: str | None) -> None:
    if name in table:
        raise ValueError(f"{name} is given twice.")
    table[name] = value


def _not_understood(word: str, limits: Collection[str]) -> str:
    if word.startswith("-"):
        return f"There is no option {word!r}. See --help."
    if word.lower() in ("unlimited", "none", "inf"):
        return "A limit set by hand is a number. To go back to the code's limit, use `unset`."
    if close := get_close_matches(word, limits, n=1):
        return f"{word!r} is not understood. Did you mean {close[0]!r}?"
    return (
        f"{word!r} is not understood. Write a label as name=value, such as tenant=acme, and a "
        f"limit as one of {', '.join(limits)}."
    )
