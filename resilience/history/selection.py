"""Which calls a question is about, and the filters that narrow them."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, Self, get_args

from budgets.labels import label_value
from budgets.money import NANO, Amount, to_attos, usd
from budgets.options import Duration, seconds, suggest
from resilience.core.clock import Clock
from resilience.core.records import Status
from resilience.history.plain import column_text
from resilience.history.totals import DAY

FOREVER = 2**62
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MAX_DAYS = 36_500


@dataclass(frozen=True)
class Selection:
    start: int = 0
    end: int = FOREVER
    """Microseconds since the epoch. The end is left out."""
    among: Mapping[str, frozenset[Any]] = field(default_factory=dict)
    """Columns, and the values that each may have."""
    at_least: Mapping[str, float] = field(default_factory=dict)
    """Sums of columns, and the least that each may be."""


def moment(microseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=microseconds)


class Filters:
    """Each gives a narrower copy, so they chain. Days are UTC's, as budgets' are by default."""

    _selection: Selection
    _clock: Clock

    def today(self) -> Self:
        return self.last_days(1)

    def yesterday(self) -> Self:
        return self._within(self._midnight() - DAY, self._midnight())

    def this_week(self) -> Self:
        """Since Monday."""
        return self.last_days(moment(self._midnight()).isoweekday())

    def this_month(self) -> Self:
        return self.last_days(moment(self._midnight()).day)

    def last_days(self, days: int) -> Self:
        """That many calendar days, today included."""
        end = self._midnight() + DAY
        return self._within(end - whole(days, "days", MAX_DAYS) * DAY, end)

    def between(self, start: date | None, end: date | None = None) -> Self:
        """Dates are whole days, both included. Of datetimes, the end is left out."""
        first = 0 if start is None else _microseconds(start, 0)
        last = FOREVER if end is None else _microseconds(end, DAY)
        if last < first or (last == first and not isinstance(end, datetime)):
            raise ValueError(f"The period ends ({end}) before it starts ({start}).")
        return self._within(first, last)

    def status(self, *statuses: str) -> Self:
        known = list(get_args(Status))
        for each in statuses:
            if each not in known:
                raise ValueError(f"{each!r} is not a status. {suggest(str(each), known)}")
        return self._among("status", statuses)

    def agent(self, *names: object) -> Self:
        """For this and the other labels, None stands for calls that lack the label."""
        return self._among("agent", names)

    def version(self, *versions: object) -> Self:
        return self._among("version", versions)

    def tenant(self, *tenants: object) -> Self:
        return self._among("tenant", tenants)

    def model(self, *models: str) -> Self:
        """By the model that answered or, where none did, the one that was asked for."""
        return self._among("model", models)

    def streaming(self, streamed: bool = True) -> Self:
        return self._with_values("streaming", frozenset([int(bool(streamed))]))

    def expensive(self, at_least: Amount = 1) -> Self:
        """In USD."""
        return self._at_least("nanos", min(-(-to_attos(usd(at_least, "cost")) // NANO), FOREVER))

    def slow(self, at_least: Duration = 5) -> Self:
        return self._at_least("duration_ms", seconds(at_least, "duration") * 1000)

    def many_tokens(self, at_least: int = 10_000) -> Self:
        return self._at_least("input_tokens + output_tokens", whole(at_least, "tokens", FOREVER))

    def _now(self) -> int:
        return round(self._clock.time() * 1e6)

    def _midnight(self) -> int:
        return self._now() // DAY * DAY

    def _changed(self, **changes: Any) -> Self:
        narrower = copy(self)
        narrower._selection = replace(self._selection, **changes)
        return narrower

    def _within(self, start: int, end: int) -> Self:
        start = max(start, self._selection.start)
        return self._changed(start=start, end=max(start, min(end, self._selection.end)))

    def _among(self, name: str, values: tuple[object, ...]) -> Self:
        if not values:
            raise TypeError(f"{name}() needs at least one value.")
        texts = ("" if each is None else label_value(f"{name} filter", each) for each in values)
        return self._with_values(name, frozenset(map(column_text, texts)))

    def _with_values(self, name: str, values: frozenset[Any]) -> Self:
        among = self._selection.among
        return self._changed(among={**among, name: values & among.get(name, values)})

    def _at_least(self, name: str, least: float) -> Self:
        bounds = self._selection.at_least
        return self._changed(at_least={**bounds, name: max(least, bounds.get(name, least))})


def whole(value: object, name: str, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
    return value


def _microseconds(when: date, add_to_a_date: int) -> int:
    if not isinstance(when, date):
        raise TypeError(f"A period takes dates or datetimes, not {type(when).__name__}.")
    if not isinstance(when, datetime):
        return _microseconds(datetime.combine(when, time(), UTC), 0) + add_to_a_date
    # As everywhere in Python, a datetime with no zone is local.
    return ((when if when.tzinfo else when.astimezone()) - EPOCH) // timedelta(microseconds=1)
