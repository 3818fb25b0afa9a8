"""`resilience status`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from resilience.config.durations import parse_duration
from resilience.core.errors import StoreUnavailableError
from resilience.ops.invocation import Invocation, invocation
from resilience.ops.output import Json, Styled, Table, json_ready, print_json, print_page
from resilience.ops.views import breaker_table, budget_json, budget_table, limit_table

app = typer.Typer()

_SPENDERS = 5
_ROWS = 15
_VIEWS: dict[str, Any] = {"breakers": breaker_table, "budgets": budget_table, "limits": limit_table}


@app.command()
def status(
    ctx: typer.Context,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh until Ctrl-C.")] = False,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between refreshes.")] = "2s",
    as_json: Json = False,
) -> None:
    """Show breakers, budgets and rate limits at a glance."""
    given = invocation(ctx)
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(given, max(parse_duration(interval), 0.1), as_json)
        return
    seen = _look(given)
    if as_json:
        print_json(_as_json(given, seen))
    else:
        print_page(_page(given, seen))
    if not any(seen.values()):
        given.found_none("worker has been seen")


def _look(given: Invocation) -> dict[str, Any]:
    """What needs attention comes first."""
    breakers, limits = given.reader.breakers.status(), given.reader.limits.status()
    return {
        "breakers": sorted(breakers, key=lambda each: each.state == "closed"),
        "budgets": given.budgets.overview(_SPENDERS),
        "limits": sorted(limits, key=lambda each: -each.used / (each.limit or 1)),
    }


def _as_json(given: Invocation, seen: dict[str, Any]) -> dict[str, Any]:
    place = {"store": given.target.store.name, "namespace": given.target.name}
    return place | seen | {"budgets": budget_json(seen["budgets"])}


def _page(given: Invocation, seen: dict[str, Any]) -> Iterator[Styled | Table]:
    yield Styled(f"{datetime.now(UTC):%H:%M:%S} UTC, {given.place}", "dim")
    if "error" in seen:
        yield Styled(seen["error"], "red")
        return
    for name, view in _VIEWS.items():
        entries = seen[name]
        yield from (Styled("", ""), Styled(name.title(), "bold underline"))
        yield view(entries[:_ROWS]) if entries else Styled("Nothing yet.", "")
        if len(entries) > _ROWS:
            yield Styled(f"`resilience {name} status` shows {len(entries) - _ROWS:,} more.", "")


def _watch(given: Invocation, interval: float, as_json: bool) -> None:
    while True:
        try:
            seen = _look(given)
        except StoreUnavailableError as error:  # An outage is when one watches.
            seen = {"error": str(error), "budgets": []}
        if as_json:
            typer.echo(json.dumps(_as_json(given, seen), default=json_ready))
        else:
            print_page(_page(given, seen), clear=True)
        time.sleep(interval)
