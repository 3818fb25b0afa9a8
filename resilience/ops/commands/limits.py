"""`resilience limits`."""

from typing import Annotated, Any

import typer

from resilience.gates.rate_limit import RateLimit
from resilience.ops.invocation import invocation
from resilience.ops.output import CommandError, Json, note, print_json, say
from resilience.ops.views import limit_table, scope_words
from resilience.ops.words import FREE_WORDS, By, Labels, Per, Reason, Words, label_names

app = typer.Typer(name="limits", help="See and set rate limits.", no_args_is_help=True)

_HELP = f"A limit is one of {', '.join(RateLimit.LIMITS)}."


@app.command(context_settings=FREE_WORDS)
def status(ctx: typer.Context, labels: Labels = None, as_json: Json = False) -> None:
    """Show each rate limit, and how much of it the last minute has used."""
    given, words = invocation(ctx), _read(labels)
    names = words.names() or RateLimit.LIMITS
    entries = [each for each in given.reader.limits.status(**words.labels) if each.name in names]
    if as_json:
        print_json(entries)
    elif entries:
        limit_table(entries).print()
    if not entries:
        whose = f" for {scope_words(words.labels)}" if words.labels else ""
        given.found_none(f"worker has published a rate limit{whose}")


@app.command("set", context_settings=FREE_WORDS)
def set_(
    ctx: typer.Context,
    setting: Annotated[
        list[str], typer.Argument(metavar="LIMIT AMOUNT [NAME=VALUE]...", help=_HELP)
    ],
    per: Per = None,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Set limits that win over the code's, at once."""
    given, words = invocation(ctx), _read(setting)
    limits: dict[str, Any] = words.amounts("limits set rpm 100 model=gpt-4o")
    if not given.declared("rate_limit"):
        given.found_none("worker has published a rate limit")
    scope = given.stack.limits.set(reason=reason, by=by, **limits, **_whose(words, per))
    say(f"Set {scope_words(limits)} for {scope_words(scope)}, in {given.place}.")
    is_one = words.labels and "*" not in scope.values()
    if is_one and not any(each.used for each in given.stack.limits.status(**words.labels)):
        note(f"Nothing has used {scope_words(scope)} in the last minute. Is it spelt right?")


@app.command(context_settings=FREE_WORDS)
def unset(
    ctx: typer.Context,
    setting: Annotated[
        list[str] | None, typer.Argument(metavar="[LIMIT]... [NAME=VALUE]...", help=_HELP)
    ] = None,
    per: Per = None,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Go back to the limits in the code: those named, or all of that scope's."""
    given, words = invocation(ctx), _read(setting)
    if not given.reader.limits.unset(*words.names(), reason=reason, by=by, **_whose(words, per)):
        raise CommandError(f"No such rate limit is set by hand in {given.place}.")
    say(f"That rate limit is no longer set by hand, in {given.place}.")


def _whose(words: Words, per: list[str] | None) -> dict[str, Any]:
    """`model=*`, as `status` shows it, is `--per model`."""
    labels = {name: value for name, value in words.labels.items() if value != "*"}
    return labels | {"per": [*label_names(per), *words.labels.keys() - labels.keys()]}


def _read(given: list[str] | None) -> Words:
    """Most rate limits are per model, so a first word that is nothing else is a model."""
    first, *rest = given or [""]
    is_model = first and not first.startswith("-") and "=" not in first
    if is_model and first.replace("-", "_").lower() not in RateLimit.LIMITS:
        amount_follows = rest and rest[0][:1].isdigit()
        given = given if amount_follows else [f"model={first}", *rest]
    return Words.read(given, RateLimit.LIMITS)
