"""What surrounds a call: its labels, its runs, and the decorated functions that it is inside."""

import threading
from collections.abc import Mapping
from contextvars import ContextVar, Token
from math import inf
from typing import TYPE_CHECKING, Any, Self

from budgets.labels import MAX_LABELS, label_name, label_value
from resilience.core.records import CallRecord, Span

if TYPE_CHECKING:
    from resilience.engine.function_attempt import FunctionAttempt
    from resilience.engine.runs import Run
    from resilience.engine.setup import Setup

BUILT_IN_LABELS = ("model", "provider")


class Scope:
    """Never changed once it is in use: an inner scope is a changed copy."""

    labels: Mapping[str, str] = {}
    metadata: Mapping[str, Any] | None = None
    setups: "tuple[Setup, ...]" = ()
    """The stacks that every request made here goes through, outermost first."""
    runs: "tuple[Run, ...]" = ()
    parent: Span | None = None
    attempt: "FunctionAttempt | None" = None
    """The innermost decorated function that is running."""
    collectors: tuple[list[CallRecord], ...] = ()
    """Lists to which the record of each call made here is added."""
    estimate: Any = None
    deadline = inf
    """When the first of the runs must end, by its clock's `monotonic()`."""

    def replace(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__ | changes
        return changed


_NOWHERE = Scope()
active_scope: ContextVar[Scope | None] = ContextVar("resilience_scope", default=None)

script_scopes: list[Scope] = []
"""Runs that a script opened on its main thread. Other threads inherit the latest."""


def current_scope() -> Scope:
    scope = active_scope.get()
    if scope is not None:
        return scope
    if script_scopes and threading.current_thread() is not threading.main_thread():
        return next(reversed(script_scopes), _NOWHERE)
    return _NOWHERE


_checked_names: set[str] = set()


def checked_labels(given: Mapping[str, object]) -> dict[str, str]:
    """Labels as text. A value of None stands for no label."""
    labels = {}
    for name, value in given.items():
        if name not in _checked_names:
            if label_name(name) in BUILT_IN_LABELS:
                raise ValueError(f"The label {name!r} is built in, and comes from the request.")
            if len(_checked_names) < 1024:
                _checked_names.add(name)
        if value is not None:
            labels[name] = label_value(name, value)
    return labels


def merged_labels(outer: Mapping[str, str], inner: Mapping[str, str]) -> Mapping[str, str]:
    labels = {**outer, **inner} if outer else inner
    if len(labels) > MAX_LABELS:
        raise ValueError(f"A call can have {MAX_LABELS} labels, and this has {len(labels)}.")
    return labels


def restore_scope(token: Token[Scope | None]) -> None:
    try:
        active_scope.reset(token)
    except ValueError:
        # Web frameworks step a generator in a new context each time, so a block that spans a
        # `yield` ends in another context than it began in.
        active_scope.set(None if token.old_value is Token.MISSING else token.old_value)


class context:
    """Gives labels to the calls made in a `with` or `async with` block.

    Labels choose budgets and limits, and appear in records. `metadata` is only recorded.
    """

    __slots__ = ("_labels", "_metadata", "_token")

    def __init__(self, *, metadata: Mapping[str, Any] | None = None, **labels: object) -> None:
        if metadata is not None and not isinstance(metadata, Mapping):
            raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}.")
        self._labels = checked_labels(labels)
        self._metadata = metadata
        self._token: Token[Scope | None] | None = None

    def __enter__(self) -> None:
        if self._token is not None:
            raise RuntimeError("This context is in use. Call context(...) again for each block.")
        outer = current_scope()
        scope = outer.replace(labels=merged_labels(outer.labels, self._labels))
        if self._metadata:
            scope.metadata = {**(outer.metadata or {}), **self._metadata}
        self._token = active_scope.set(scope)

    def __exit__(self, *_: object) -> None:
        token, self._token = self._token, None
        assert token is not None
        restore_scope(token)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
