"""Filters as text, from a command line or from the dashboard's address."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING

from resilience.config.durations import parse_duration
from resilience.history.selection import moment

if TYPE_CHECKING:
    from resilience.history.calls import Calls

FILTERS = {
    "period": ("PERIOD", "today, yesterday, week, month, or a number of days such as 7d."),
    "since": ("DATE", "From a date, a time (UTC unless it names a zone), or as long ago as 2h."),
    "until": ("DATE", "To the end of a date, up to a time, or up to as long ago as 30d."),
    "status": ("STATUS", "running, success, error or timeout; several with commas."),
    "agent": ("NAME", "The agent label."),
    "version": ("NAME", "The version label."),
    "tenant": ("NAME", "The tenant label."),
    "model": ("NAME", "The model that answered, or else the one asked for."),
    "streaming": ("yes|no", "Only streams, or none."),
    "min_cost": ("USD", "Calls that cost at least this."),
    "min_duration": ("DURATION", "Calls that took at least this, such as 5s."),
    "min_tokens": ("N", "Calls with at least this many tokens."),
}
"""Each one's placeholder and help."""

_PERIODS = {"today": "today", "yesterday": "yesterday", "week": "this_week", "month": "this_month"}


def narrowed(calls: "Calls", given: Mapping[str, str]) -> "Calls":
    for name, text in given.items():
        if not text:  # most likely an unset shell variable, which must not widen a purge
            raise ValueError(f"The filter {name} has no value.")
        if name in ("agent", "version", "tenant", "model"):
            calls = getattr(calls, name)(text)
    if "period" in given:
        calls = _in_period(calls, given["period"])
    if "since" in given or "until" in given:
        calls = calls.between(*(point_in_time(calls, given.get(end)) for end in ("since", "until")))
    if "status" in given:
        calls = calls.status(*given["status"].split(","))
    if "streaming" in given:
        if given["streaming"] not in ("yes", "no"):
            raise ValueError(f"streaming must be yes or no, not {given['streaming']!r:.40}.")
        calls = calls.streaming(given["streaming"] == "yes")
    if "min_cost" in given:
        calls = calls.expensive(given["min_cost"].removeprefix("$"))
    if "min_duration" in given:
        calls = calls.slow(parse_duration(given["min_duration"]))
    if "min_tokens" in given:
        if not given["min_tokens"].isdecimal():
            raise ValueError(f"tokens must be a whole number, not {given['min_tokens']!r:.40}.")
        calls = calls.many_tokens(int(given["min_tokens"]))
    return calls


def _in_period(calls: "Calls", text: str) -> "Calls":
    if method := _PERIODS.get(re.sub("^this[-_ ]", "", text)):
        chosen: Calls = getattr(calls, method)()
        return chosen
    if days := re.fullmatch(r"(\d{1,6})d?", text):
        return calls.last_days(int(days[1]))
    raise ValueError(f"{text!r:.40} is not a period. Give {FILTERS['period'][1]}")


def point_in_time(calls: "Calls", text: str | None) -> date | None:
    """A date, which stands for its whole day, or a time."""
    if text is None:
        return None
    now = moment(calls._now())
    if text in ("today", "yesterday"):
        return now.date() - timedelta(days=text == "yesterday")
    with suppress(ValueError):
        return date.fromisoformat(text)
    with suppress(ValueError):
        when = datetime.fromisoformat(text)
        return when if when.tzinfo else when.replace(tzinfo=UTC)
    # A bare number would be seconds, and `purge --until 30` would spare next to nothing.
    if text[-1:].isalpha():
        with suppress(ValueError, OverflowError):
            return now - timedelta(seconds=parse_duration(text))
    raise ValueError(
        f"{text!r:.40} is not a date or time. Write 2027-01-31, 2027-01-31T14:30, yesterday, "
        "or how long ago, such as 2h."
    )
