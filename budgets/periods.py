"""Calendar periods, in any time zone."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from math import inf
from typing import Literal, get_args
from zoneinfo import ZoneInfo

PeriodName = Literal["hourly", "daily", "weekly", "monthly", "total"]
PERIODS: tuple[PeriodName, ...] = get_args(PeriodName)


def zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; use one like 'Europe/Berlin'.") from None


def bounds(period: str, timezone: str, now: float) -> tuple[float, float]:
    """When the period that contains `now` starts and ends. Weeks start on Monday."""
    if period == "total":
        return 0, inf
    tz = zone(timezone)
    local = datetime.fromtimestamp(int(now), tz)
    if period == "hourly":
        # Counted in real time, so that an hour which the clocks repeat is two periods.
        start = int(now) - local.minute * 60 - local.second
        return start, start + 3600
    first = local.date()
    if period == "daily":
        following = first + timedelta(days=1)
    elif period == "weekly":
        first -= timedelta(days=first.weekday())
        following = first + timedelta(weeks=1)
    else:
        first = first.replace(day=1)
        following = (first + timedelta(days=31)).replace(day=1)
    return _midnight(first, tz), _midnight(following, tz)


def _midnight(day: date, tz: tzinfo) -> float:
    return datetime.combine(day, time(), tz).timestamp()
