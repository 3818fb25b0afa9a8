"""Tells usage that a function hands us from usage that has been charged already."""

import re
import weakref
from collections import deque
from typing import Any

from budgets.prices import bare_name
from budgets.usage import Usage
from resilience.core.format import Reading
from resilience.core.records import AttemptRecord

_MAX_KEPT = 4096
_VERSION = re.compile(r"-(\d{4}-?\d\d-?\d\d|latest)$")

_charged: dict[int, "weakref.ref[Any]"] = {}


def note_charged(reply: object) -> None:
    """A function may pass this reply on: from a thread of its own, say, or from its cache."""
    if type(reply).__weakrefoffset__:
        if len(_charged) >= _MAX_KEPT:
            alive = [each for each in _charged.copy().items() if each[1]() is not None]
            _charged.clear()
            _charged.update(alive[-_MAX_KEPT // 2 :])
        _charged[id(reply)] = weakref.ref(reply)


def was_charged(reply: object) -> bool:
    known = _charged.get(id(reply))
    return known is not None and known() is reply


def same_model(one: str, other: str) -> bool:
    return one == other or _VERSION.sub("", bare_name(one)) == _VERSION.sub("", bare_name(other))


class Seen(deque[AttemptRecord]):
    """The latest charged attempts inside one function."""

    def __init__(self) -> None:
        super().__init__(maxlen=_MAX_KEPT)

    def has_model(self, model: str | None) -> bool:
        """Whether a reading that names this model, or none, may have come from them."""
        names = {name for each in self for name in (each.model, each.response_model) if name}
        return any(model is None or same_model(model, name) for name in names)

    def apart_from(self, readings: list[Reading]) -> list[Reading]:
        """The readings that are none of these attempts. Each attempt accounts for one."""
        used = [each.usage for each in self if each.usage]
        counts = [*map(_counts, used), *[_counts(sum(used, Usage()))] * (len(used) > 1)]
        others = []
        for reading in readings:
            if _counts(reading.usage) in counts and self.has_model(reading.model):
                counts.remove(_counts(reading.usage))
            else:
                others.append(reading)
        return others


def _counts(usage: Usage | None) -> tuple[int, int] | None:
    return None if usage is None else (usage.input_tokens, usage.output_tokens)
