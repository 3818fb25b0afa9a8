"""`resilience report`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from resilience.ops.history_commands import wording
from resilience.ops.history_commands.query import point_in_time
from resilience.ops.history_commands.shared import filtered
from resilience.ops.output import Json, note, print_json, print_table, say

if TYPE_CHECKING:
    from resilience.history.calls import Calls
    from resilience.history.figures import Figures, Spread, Summary

app = typer.Typer(
    name="report", help="Spend, errors and latency, from the history.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument()]
_COLUMNS = ("cost", "calls", "cost_per_call", "total_tokens", "error_rate", "mean_duration_ms")


@app.command()
@filtered
def summary(calls: "Calls", as_json: Json = False) -> None:
    """A period, by default today, beside the one before it."""
    print_json(calls.summary()) if as_json else _print_summary(calls.summary())


@app.command()
@filtered
def daily(
    calls: "Calls",
    day: Annotated[str | None, typer.Argument(help="A date, today or yesterday.")] = None,
    as_json: Json = False,
) -> None:
    """One day, by default today: its summary, and who spent what."""
    report = calls.daily(point_in_time(calls, day))
    if as_json:
        return print_json(report)
    _print_summary(report.summary)
    _print_sections(Agent=report.agents, Model=report.models, Tenant=report.tenants)


@app.command()
@filtered
def cost(
    calls: "Calls",
    by: Literal["agent", "model", "tenant", "version", "status"] = "model",
    limit: Annotated[int, typer.Option(metavar="N", help="How many.")] = 100,
    as_json: Json = False,
) -> None:
    """Cost by model, agent or tenant, highest first."""
    groups = calls.cost_by(by, limit)
    print_json(groups) if as_json else _print_groups(by.title(), groups)


@app.command()
@filtered
def agent(calls: "Calls", name: Name, as_json: Json = False) -> None:
    """One agent's statistics, by version and by model."""
    report = calls.agent_report(name)
    if as_json:
        return print_json(report)
    _print_side_by_side({name: report.figures})
    _print_spread("Duration", report.duration)
    _print_sections(Version=report.versions, Model=report.models)


@app.command()
@filtered
def compare(calls: "Calls", name: Name, before: Name, after: Name, as_json: Json = False) -> None:
    """Two versions of an agent."""
    both = calls.compare(name, before, after)
    for version, figures in ((before, both.before), (after, both.after)):
        if not figures.calls:  # It would look like a saving of 100%.
            note(f"No calls match version {version!r} of agent {name!r}.")
    if as_json:
        return print_json(both)
    _print_side_by_side({before: both.before, after: both.after}, both.change)


@app.command()
@filtered
def trend(calls: "Calls", every: Literal["day", "hour"] = "day", as_json: Json = False) -> None:
    """The figures of each day or hour."""
    points = calls.trend(every)
    if as_json:
        return print_json([{"start": start, **each.to_dict()} for start, each in points.items()])
    shape = "%Y-%m-%d" if every == "day" else "%Y-%m-%d %H:00"
    _print_groups(f"{every.title()} (UTC)", {f"{t:{shape}}": each for t, each in points.items()})


@app.command()
@filtered
def streaming(calls: "Calls", as_json: Json = False) -> None:
    """The share of calls that streamed, and their time to first token."""
    rate, spread = calls.streaming_rate(), calls.time_to_first_token()
    if as_json:
        return print_json({"streaming_rate": rate, "time_to_first_token": spread})
    say(f"Streamed: {wording.percent(rate)}")
    _print_spread("Time to first token", spread)


def _print_summary(report: "Summary") -> None:
    say(f"Now:    {wording.period(report.start, report.end)}")
    say(f"Before: {wording.period(report.previous_start, report.previous_end)}")
    _print_side_by_side({"Before": report.previous, "Now": report.figures}, report.change)


def _print_side_by_side(
    columns: "Mapping[str, Figures]", change: Mapping[str, float | None] | None = None
) -> None:
    rows = [
        (
            figure.title,
            *(figure.words(getattr(each, name)) for each in columns.values()),
            *([wording.change(change[name])] if change else []),
        )
        for name, figure in wording.FIGURES.items()
    ]
    print_table(("", *(f">{title}" for title in columns), *([">Change"] if change else [])), rows)


def _print_groups(title: str, groups: "Mapping[str, Figures]") -> None:
    if not groups:
        return note("No calls match.")
    figures = {name: wording.FIGURES[name] for name in _COLUMNS}
    rows = [
        (group or "(none)", *(how.words(getattr(each, name)) for name, how in figures.items()))
        for group, each in groups.items()
    ]
    print_table((title, *(f">{each.title}" for each in figures.values())), rows)
    if unpriced := sum(each.unpriced for each in groups.values()):
        note(f"The cost of {unpriced:,} calls is unknown, and is left out.")


def _print_sections(**sections: "Mapping[str, Figures]") -> None:
    for title, groups in sections.items():
        if groups.keys() - {""}:
            say("")
            _print_groups(title, groups)


def _print_spread(title: str, spread: "Spread") -> None:
    ranks = ("p50", "p95", "p99", "longest")
    times = ", ".join(f"{rank} {wording.duration(getattr(spread, rank))}" for rank in ranks)
    say(f"{title}, of the latest {spread.calls:,} calls: {times}")
