"""The sink that keeps events in memory, and sums their tokens."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from budgets.labels import label_value
from budgets.options import OptionError
from budgets.usage import Usage
from resilience.core.events import Event
from resilience.core.process import renew_after_fork
from resilience.core.records import CallRecord

Choice = str | int | Iterable[str | int] | None
"""One value or several. None is any."""


class Recorder:
    """Keeps the latest `limit` events of the kinds and steps given. Read it after `stack.flush()`.

    Tokens are summed over every call that it is sent, kept or not.
    """

    def __init__(self, *, kind: Choice = None, step: Choice = None, limit: int = 10_000) -> None:
        if type(limit) is not int or limit < 1:
            raise OptionError(f"limit must be a whole number, 1 or more, not {limit!r}.")
        self._wanted = _filters(kind=kind, step=step)
        self._limit = limit
        renew_after_fork(self)
        self.clear()

    def start_afresh(self) -> None:
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._events: OrderedDict[str, Event] = OrderedDict()
            self._summed: OrderedDict[str, None] = OrderedDict()
            self._usage = Usage()
            self._by_step: OrderedDict[str, Usage] = OrderedDict()
            self._by_task: OrderedDict[str, Usage] = OrderedDict()

    def emit(self, event: Event) -> None:
        # Known by id: stacks that nest, and share this recorder, each send the same call.
        with self._lock:
            if _matches(event, self._wanted):
                self._events[event.id] = event
            if isinstance(event.record, CallRecord) and event.id not in self._summed:
                self._summed[event.id] = None
                self._sum(event, event.record)
            for kept in (self._events, self._summed, self._by_step, self._by_task):
                if len(kept) > self._limit:
                    kept.popitem(last=False)

    def events(
        self, *, kind: Choice = None, name: Choice = None, step: Choice = None, task: Choice = None
    ) -> list[Event]:
        """The events that match, in the order in which they ended."""
        wanted = _filters(kind=kind, name=name, step=step, task=task)
        with self._lock:
            return [event for event in self._events.values() if _matches(event, wanted)]

    @property
    def usage(self) -> Usage:
        return self._usage

    @property
    def usage_by_step(self) -> dict[str, Usage]:
        with self._lock:
            return dict(self._by_step)

    @property
    def usage_by_task(self) -> dict[str, Usage]:
        with self._lock:
            return dict(self._by_task)

    def _sum(self, event: Event, call: CallRecord) -> None:
        for used in (each.usage for each in call.attempts if each.usage is not None):
            self._usage = _plus(self._usage, used)
            for sums, key in ((self._by_step, event.step), (self._by_task, event.task)):
                if key is not None:
                    sums[key] = _plus(sums.get(key, Usage()), used)


def _plus(total: Usage, used: Usage) -> Usage:
    total += used
    total.extras = ()  # These would pile up, one for each call.
    return total


def _filters(**choices: Choice) -> dict[str, set[str]]:
    listed = {
        k: [v] if isinstance(v, str | int) else v for k, v in choices.items() if v is not None
    }
    return {name: {label_value(name, each) for each in values} for name, values in listed.items()}


def _matches(event: Event, wanted: dict[str, set[str]]) -> bool:
    return all(getattr(event, name) in values for name, values in wanted.items())
