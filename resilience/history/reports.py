"""Reports on the calls that the filters have chosen."""

from datetime import UTC, date, datetime
from typing import Literal, get_args

from budgets.options import suggest
from budgets.threads import in_thread
from resilience.history.figures import (
    AgentReport,
    Comparison,
    DailyReport,
    Figures,
    Spread,
    Summary,
)
from resilience.history.reader import Reader
from resilience.history.selection import FOREVER, Filters, moment, whole
from resilience.history.sums import summed
from resilience.history.totals import DAY, HOUR, MEASURES

Group = Literal["agent", "model", "tenant", "version", "status"]

SPREAD_OF = 10_000
"""How many of the latest calls percentiles are taken from."""
MAX_POINTS = 10_000
MAX_GROUPS = 10_000

_NOTHING = Figures.of(dict.fromkeys(MEASURES, 0))
_WIDTHS = {"hour": HOUR, "day": DAY}


class Reports(Filters):
    """Each has an async form, such as `asummary`."""

    _reader: Reader

    def count(self) -> int:
        groups = summed(self._reader, self._selection, measures=("calls",))
        return sum(each["calls"] for each in groups.values())

    def figures(self) -> Figures:
        groups = summed(self._reader, self._selection)
        return Figures.of(groups[None]) if groups else _NOTHING

    def summary(self) -> Summary:
        """Of the period chosen, or else of today."""
        chosen = self._selection
        if not chosen.start and chosen.end == FOREVER:
            return self.today().summary()
        if not chosen.start:
            raise ValueError("A summary needs a period with a start, to find the one before it.")
        end = max(self._midnight() + DAY, chosen.start) if chosen.end == FOREVER else chosen.end
        now, length = self._now(), end - chosen.start
        # A morning beside the whole day before it would always look like a fall.
        reached = now + 1 if chosen.start <= now < end else end
        before = max(chosen.start - length, 0), max(reached - length, 0)
        previous = self._changed(start=before[0], end=before[1]).figures()
        figures = self._changed(end=end).figures()
        start, stop, *earlier = (moment(min(t, _LAST_MOMENT)) for t in (chosen.start, end, *before))
        change = Comparison.of(previous, figures).change
        return Summary(start, stop, figures, earlier[0], earlier[1], previous, change)

    def cost_by(self, group: Group, most: int = 100) -> dict[str, Figures]:
        """The `most` that cost most, in that order. Calls without the label are under "".

        By model, cost and tokens go to each attempt's own model.
        """
        if group not in (known := list(get_args(Group))):
            raise ValueError(f"Costs are not kept by {group!r}. {suggest(str(group), known)}")
        groups = summed(self._reader, self._selection, group, most=whole(most, "most", MAX_GROUPS))
        figures = {name: Figures.of(groups[name]) for name in sorted(groups)}
        ranked = sorted(figures, key=lambda name: figures[name].cost, reverse=True)
        return {name: figures[name] for name in ranked[:most]}

    def trend(self, every: Literal["hour", "day"] = "day") -> dict[datetime, Figures]:
        """The figures of each hour or day, those without calls included."""
        if every not in _WIDTHS:
            raise ValueError(f'every must be "hour" or "day", not {every!r}.')
        chosen, width = self._selection, _WIDTHS[every]
        groups = summed(self._reader, chosen, width)
        start = chosen.start // width * width if chosen.start else min(groups, default=FOREVER)
        end = max([self._now(), *groups]) + 1 if chosen.end == FOREVER else chosen.end
        buckets = range(start, end, width)
        if len(buckets) > MAX_POINTS:
            raise ValueError(f"A trend has at most {MAX_POINTS:,} points: choose a shorter period.")
        return {moment(t): Figures.of(groups[t]) if t in groups else _NOTHING for t in buckets}

    def daily(self, day: date | None = None) -> DailyReport:
        """One day's summary, and who spent what. By default today, or a past period's last day."""
        day = day or moment(min(self._now(), self._selection.end - 1)).date()
        if isinstance(day, datetime):  # Between a time and itself there would be nothing.
            day = day.astimezone(UTC).date()
        chosen = self.between(day, day)
        groups = chosen.cost_by("agent"), chosen.cost_by("model"), chosen.cost_by("tenant", 10)
        return DailyReport(chosen.summary(), *groups)

    def agent_report(self, name: str) -> AgentReport:
        own = self.agent(name)
        groups = own.cost_by("version"), own.cost_by("model")
        return AgentReport(name, own.figures(), own.duration(), *groups)

    def compare(self, agent: str, before: object, after: object) -> Comparison:
        """Two versions of an agent."""
        own = self.agent(agent)
        return Comparison.of(own.version(before).figures(), own.version(after).figures())

    def streaming_rate(self) -> float | None:
        return self.figures().streaming_rate

    def duration(self) -> Spread:
        return self.status("success", "error", "timeout")._spread("duration_ms")

    def time_to_first_token(self) -> Spread:
        return self.streaming()._spread("first_token_ms")

    acount = in_thread(count)
    afigures = in_thread(figures)
    asummary = in_thread(summary)
    acost_by = in_thread(cost_by)
    atrend = in_thread(trend)
    adaily = in_thread(daily)
    aagent_report = in_thread(agent_report)
    acompare = in_thread(compare)
    astreaming_rate = in_thread(streaming_rate)
    aduration = in_thread(duration)
    atime_to_first_token = in_thread(time_to_first_token)

    def _spread(self, column: str) -> Spread:
        found = self._reader.page(self._selection, SPREAD_OF, newest_first=True, columns=[column])
        return Spread.of([row[column] for row in found if row[column] is not None])


_LAST_MOMENT = 253_402_300_799_999_999
"""The end of the year 9999."""
