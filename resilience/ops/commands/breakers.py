"""`resilience breakers`."""

from difflib import get_close_matches
from typing import Annotated

import typer

from resilience.config.durations import parse_duration
from resilience.ops.invocation import Invocation, invocation
from resilience.ops.output import Json, Yes, confirm, note, print_json, say
from resilience.ops.views import breaker_table
from resilience.ops.words import By, Reason

app = typer.Typer(name="breakers", help="See, open and close breakers.", no_args_is_help=True)

Model = Annotated[str, typer.Argument(metavar="MODEL")]


@app.command()
def status(
    ctx: typer.Context,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]")] = None,
    as_json: Json = False,
) -> None:
    """Show each model's breaker, and any paused credential."""
    given = invocation(ctx)
    entries = given.reader.breakers.status(model)
    if as_json:
        print_json(entries)
    elif entries:
        breaker_table(entries).print()
    if model and not entries:
        _warn_if_unseen(given, model)
    elif not entries:
        given.found_none("breaker has seen traffic")


@app.command("open")
def open_(
    ctx: typer.Context,
    model: Model,
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="Such as 10m. Left out: until it is closed."),
    ] = None,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Refuse calls to a model on every endpoint, so that its fallbacks answer."""
    given = invocation(ctx)
    seconds = None if duration is None else parse_duration(duration)
    _warn_if_unseen(given, model)
    given.stack.breakers.open(model, seconds, reason=reason, by=by)
    say(f"Opened {model} {f'for {duration}' if duration else 'until closed'}, in {given.place}.")


@app.command()
def close(ctx: typer.Context, model: Model, reason: Reason = None, by: By = None) -> None:
    """Let calls to a model through again, whatever opened or paused it."""
    given = invocation(ctx)
    was_open = any(each.state != "closed" for each in given.reader.breakers.status(model))
    if not was_open:
        _warn_if_unseen(given, model)
    given.reader.breakers.close(model, reason=reason, by=by)
    say(f"Closed {model} in {given.place}." if was_open else f"{model} was not open.")


@app.command()
def reset(ctx: typer.Context, yes: Yes = False, reason: Reason = None, by: By = None) -> None:
    """Close every breaker, and end every pause."""
    given = invocation(ctx)
    count = len({each.model for each in given.reader.breakers.status() if each.state != "closed"})
    confirm(f"Close every breaker in {given.place} ({count} open)?", yes)
    given.reader.breakers.reset_all(reason=reason, by=by)
    say(f"Every breaker in {given.place} is closed ({count} had been open).")


def _warn_if_unseen(given: Invocation, model: str) -> None:
    breakers = given.reader.breakers
    if any(each.endpoint is not None for each in breakers.status(model)):
        return
    given.found_none(f"breaker has seen traffic to {model!r}")
    others = {each.model for each in breakers.status()} - {model}
    if close_names := get_close_matches(model, others, n=1):
        note(f"Did you mean {close_names[0]!r}?")
