"""`stack.emit` and `stack.span`: events that agents and users add to the stream."""

import re
from collections.abc import Mapping
from contextvars import Token
from typing import TYPE_CHECKING, Any

from budgets.labels import label_value
from resilience.core.events import Event
from resilience.core.scope import Scope, active_scope, current_scope, restore_scope
from resilience.history.plain import plain
from resilience.store.namespace import Namespace

if TYPE_CHECKING:
    from resilience.telemetry.hub import Telemetry

MAX_VALUE_BYTES = 65_536
_OUR_KINDS = ("model", "run", "notice")
_is_word = re.compile(r"[\w.:-]{1,64}").fullmatch


def new_event(namespace: Namespace, kind: str, name: str, data: Mapping[str, Any]) -> Event:
    """An event, stamped with the labels and the parent that surround the caller."""
    if not (isinstance(kind, str) and _is_word(kind)):
        raise ValueError(f"An event's kind is one short word, such as 'tool', not {kind!r:.80}.")
    if kind in _OUR_KINDS:
        raise ValueError(f"Events of the kind {kind!r} come from the stack. Use another word.")
    scope = current_scope()
    name = label_value("event name", name)
    event = Event(kind, name, namespace.name, scope.labels, namespace.clock.time())
    event.metadata, event.data = scope.metadata, snapshot(data)
    if scope.parent is not None:
        event.nest_in(scope.parent)
    return event


def snapshot(data: Mapping[str, Any]) -> dict[str, Any]:
    """A JSON-ready copy, which the caller cannot change before a sink reads it."""
    return {str(name): plain(value, MAX_VALUE_BYTES) for name, value in data.items()}


class EventBlock:
    """Times a `with` or `async with` block, and is the parent of what happens in it."""

    def __init__(
        self, telemetry: "Telemetry", kind: str, name: str, data: Mapping[str, Any]
    ) -> None:
        self._telemetry = telemetry
        self._facts = (kind, name, data)
        self._entered: tuple[Event, Token[Scope | None]] | None = None

    def __enter__(self) -> Event:
        if self._entered is not None:
            raise RuntimeError("This span is in use. Call stack.span(...) again for each block.")
        event = new_event(self._telemetry.namespace, *self._facts)
        event.status = "running"
        self._entered = event, active_scope.set(current_scope().replace(parent=event))
        self._telemetry.started(event)
        return event

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._entered is not None
        (event, token), self._entered = self._entered, None
        restore_scope(token)
        event.duration_ms = (self._telemetry.namespace.clock.time() - event.started) * 1000
        event.status, event.data = "success", snapshot(event.data)
        if error is not None:
            event.status = "timeout" if isinstance(error, TimeoutError) else "error"
            event.error = event.error_class = type(error).__name__
        self._telemetry.finished(event, True)

    async def __aenter__(self) -> Event:
        return self.__enter__()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.__exit__(_, error, __)
