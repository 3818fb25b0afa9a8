"""Reads ledgers from the store, and zeroes them, a page at a time."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from heapq import nlargest
from importlib.resources import files
from math import inf
from typing import Any, Literal, Protocol

from budgets.declared import Declared
from budgets.labels import parse_scope, scope_text
from budgets.ledger import LEDGER_LUA, Ledger, from_units
from budgets.status import BudgetStatus

_LUA = LEDGER_LUA + files("budgets").joinpath("tracker.lua").read_text()
_INDEXES = "0123456789abcdef"
_PAGE = 200


class Scripts(Protocol):
    """Runs scripts in one namespace of a store."""

    def execute(self, source: str, *args: str | int) -> Any: ...
    def scan(self, source: str, *args: str | int) -> dict[str, str]: ...
    def now(self) -> float: ...
    def declared(self, gate: str) -> list[dict[str, Any]]: ...
    def hand_set(self, table: str) -> dict[str, str]: ...
    def set_by_hand(self, table: str, name: str, value: str | None) -> bool: ...
    def log_change(self, action: str, target: str, reason: str | None, by: str | None) -> None: ...


class Reading:
    """One look at the ledgers that have some labels, or at each budget's `most` biggest."""

    def __init__(
        self,
        scripts: Scripts,
        labels: Mapping[str, str],
        *,
        action: Literal["read", "reset", "release"] = "read",
        most: int | None = None,
    ) -> None:
        self._scripts, self._labels, self._action, self._most = scripts, labels, action, most
        self._now = scripts.now()

    def of(self, declared: Sequence[Declared]) -> list[BudgetStatus]:
        # Of a hard and a soft limit on one ledger, a limit set by hand replaces the hard one.
        hard = {each.ledger for each in declared if each.hard}
        return [
            entry
            for each in declared
            for entry in self._entries(each, steered=each.hard or each.ledger not in hard)
        ]

    def _entries(self, declared: Declared, steered: bool) -> Iterator[BudgetStatus]:
        ledger, only, labels = declared.ledger, declared.only, self._labels
        family, start, end = ledger.family(self._now)
        bounds = [None if end == inf else datetime.fromtimestamp(t, UTC) for t in (start, end)]
        wanted = {name: labels[name] for name in ledger.per if name in labels}
        if named := len(wanted) == len(ledger.per):
            scopes = [scope_text(wanted)]
        else:
            listed = self._scopes(ledger, family)
            scopes = [s for s in listed if not wanted or wanted.items() <= parse_scope(s).items()]
        hand_set = ledger.hand_set if steered else "-"
        for first in range(0, len(scopes), _PAGE):
            page = scopes[first : first + _PAGE]
            rows = self._scripts.execute(_LUA, self._action, family, hand_set, *page)
            for text, row in zip(page, rows, strict=True):
                *amounts, applied, by_hand = row.split()
                if applied == "?" and declared.override:
                    continue
                scope = only | parse_scope(text)
                limit, hard = declared.terms({**labels, **scope} if named else None, applied)
                spent, held, unconfirmed = (from_units(ledger.unit, n) for n in amounts)
                yield BudgetStatus(
                    period=ledger.period,
                    scope=scope,
                    unit=ledger.unit,
                    enforcement="hard" if hard else "soft",
                    limit=limit if by_hand == "?" else from_units(ledger.unit, by_hand),
                    spent=spent,
                    held=held,
                    unconfirmed=unconfirmed,
                    started_at=bounds[0],
                    resets_at=bounds[1],
                    set_by_hand=by_hand != "?",
                    limit_known=not (
                        declared.varies and limit is None and applied == by_hand == "?"
                    ),
                )

    def _scopes(self, ledger: Ledger, family: str) -> list[str]:
        """Biggest spenders first, and then those that have only a limit set by hand."""
        most = self._most
        spent: dict[str, str] = {}
        for index in _INDEXES:
            if most is None or most > 1000:
                spent |= self._scripts.scan(_LUA, "scan", family, index)
            elif most > 0:
                page = self._scripts.execute(_LUA, "list", family, index, 0, most - 1)
                spent |= zip(page[::2], page[1::2], strict=True)
        count = len(spent) if most is None else most
        scopes = nlargest(count, sorted(spent), key=lambda scope: float(spent[scope]))
        if len(scopes) == most:
            return scopes
        start = ledger.hand_set
        own = (name.removeprefix(start) for name in self._set_by_hand if name.startswith(start))
        idle = (scope for scope in own if scope not in spent and "*" not in scope)
        return [*scopes, *(s for s in idle if tuple(parse_scope(s)) == ledger.per)][:most]

    @cached_property
    def _set_by_hand(self) -> list[str]:
        return sorted(self._scripts.hand_set("limits"))
