"""`resilience budgets`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from budgets import Budget, BudgetStatus, Forecast
from budgets.periods import PERIODS
from resilience.ops.invocation import Invocation, invocation
from resilience.ops.output import (
    CommandError,
    Json,
    Styled,
    Yes,
    confirm,
    note,
    print_json,
    print_table,
    say,
)
from resilience.ops.views import (
    amount,
    budget_json,
    budget_name,
    budget_table,
    scope_words,
    time_until,
)
from resilience.ops.words import FREE_WORDS, By, Labels, Per, Reason, Words, label_names

app = typer.Typer(name="budgets", help="See, set and reset budgets.", no_args_is_help=True)

_SHOWN = 50

Unit = Annotated[str | None, typer.Option("--unit", metavar="UNIT", help="usd, tokens or calls.")]


def _words(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, help=f"A period is one of {', '.join(PERIODS)}.")


@app.command(context_settings=FREE_WORDS)
def status(
    ctx: typer.Context,
    labels: Labels = None,
    everything: Annotated[
        bool, typer.Option("--all", help=f"Not only each budget's {_SHOWN} biggest spenders.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what is spent, held and left."""
    given, words = invocation(ctx), Words.read(labels, PERIODS)
    period = words.only_name()
    if words.labels or everything or as_json:
        entries = given.budgets.status(**words.labels)
    else:
        entries = given.budgets.overview(_SHOWN)
        if len(given.budgets.overview(_SHOWN + 1)) > len(entries):
            note(f"These are each budget's {_SHOWN} biggest spenders. --all shows the rest.")
    _report(given, [each for each in entries if period in (None, each.period)], words, as_json)


@app.command(context_settings=FREE_WORDS)
def top(
    ctx: typer.Context,
    period: Annotated[list[str] | None, _words("[PERIOD]")] = None,
    per: Annotated[
        str | None, typer.Option("--per", "--by", metavar="LABEL", help="Such as tenant.")
    ] = None,
    most: Annotated[
        int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many of each budget.")
    ] = 10,
    as_json: Json = False,
) -> None:
    """Show the biggest spenders of each budget that is kept per label."""
    given, words = invocation(ctx), Words.read(period, PERIODS)
    if words.labels:
        raise ValueError("`top` takes no labels. For one scope, use `budgets status`.")
    _report(given, given.budgets.top(most, period=words.only_name(), per=per), words, as_json)


@app.command(context_settings=FREE_WORDS)
def forecast(ctx: typer.Context, labels: Labels = None, as_json: Json = False) -> None:
    """Show where spending is heading, at its average rate so far."""
    given, words = invocation(ctx), Words.read(labels, PERIODS)
    period = words.only_name()
    entries = [e for e in given.budgets.forecast(**words.labels) if period in (None, e.period)]
    if as_json:
        print_json(entries)
    elif entries:
        headings = ("Budget", "For", ">Limit", ">Spent", ">At its end", ">Runs out", ">Resets")
        print_table(headings, map(_forecast_row, entries))
    if not entries:
        _found_none(given, words)


@app.command("set", context_settings=FREE_WORDS)
def set_(
    ctx: typer.Context,
    setting: Annotated[list[str], _words("PERIOD LIMIT [NAME=VALUE]...")],
    unit: Unit = None,
    per: Per = None,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Set a limit that wins over the code's, at once."""
    given, words = invocation(ctx), Words.read(setting, PERIODS)
    limits: dict[str, Any] = words.amounts("budgets set daily 50 tenant=acme")
    given_unit: Any = unit or "usd"
    Budget(**limits, unit=given_unit)  # All are checked before any is set.
    options = _options(words, unit, per, reason, by)
    if not given.declared("budget"):
        given.found_none("worker has published a budget")
    for period, limit in limits.items():
        given.stack.budgets.set(period, limit, **options)
        say(f"Set the {period} limit for {_whose(words, per)} to {limit}, in {given.place}.")
    budgets = given.stack.budgets
    entries = budgets.status(**words.labels) if words.labels else budgets.overview(10 if per else 0)
    if changed := [each for each in entries if each.period in limits and each.set_by_hand]:
        budget_table(changed).print()


@app.command(context_settings=FREE_WORDS)
def unset(
    ctx: typer.Context,
    setting: Annotated[list[str], _words("PERIOD [NAME=VALUE]...")],
    unit: Unit = None,
    per: Per = None,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Go back to the limit in the code."""
    given, words = invocation(ctx), Words.read(setting, PERIODS)
    if (period := words.only_name()) is None:
        raise ValueError("Name the period, as in `resilience budgets unset daily tenant=acme`.")
    what = f"{period} limit for {_whose(words, per)}"
    if not given.reader.budgets.unset(period, **_options(words, unit, per, reason, by)):
        raise CommandError(f"No {what} is set by hand in {given.place}.")
    say(f"The {what} is no longer set by hand, in {given.place}.")


@app.command(context_settings=FREE_WORDS)
def reset(
    ctx: typer.Context,
    which: Annotated[list[str] | None, _words("[PERIOD] [NAME=VALUE]...")] = None,
    unconfirmed: Annotated[
        bool, typer.Option("--unconfirmed", "--unconfirmed-only", help="Keep what was spent.")
    ] = False,
    yes: Yes = False,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Zero what is spent and unconfirmed. With no labels: in every budget, for everyone."""
    given, words = invocation(ctx), Words.read(which, PERIODS)
    period, budgets = words.only_name(), given.budgets
    before = [each for each in budgets.status(**words.labels) if period in (None, each.period)]
    if not before:
        _found_none(given, words)
        raise CommandError("Nothing was changed.")
    what = "what is unconfirmed" if unconfirmed else "the spend"
    count = f"{len(before):,} {'entry' if len(before) == 1 else 'entries'}"
    if not yes:
        budget_table(before[:_SHOWN]).print()
    confirm(f"Zero {what} in {count}, in {given.place}?", yes)
    budgets.reset(period, unconfirmed_only=unconfirmed, reason=reason, by=by, **words.labels)
    say(f"Zeroed {what} in {count}.")


def _options(
    words: Words, unit: str | None, per: list[str] | None, reason: str | None, by: str | None
) -> dict[str, Any]:
    return words.labels | {"unit": unit, "per": label_names(per), "reason": reason, "by": by}


def _whose(words: Words, per: list[str] | None) -> str:
    return f"each {' and '.join(label_names(per))}" if per else scope_words(words.labels)


def _report(
    given: Invocation, entries: Sequence[BudgetStatus], words: Words, as_json: bool
) -> None:
    if as_json:
        print_json(budget_json(entries))
    elif entries:
        budget_table(entries).print()
    if not entries:
        _found_none(given, words)


def _found_none(given: Invocation, words: Words) -> None:
    ledgers = [each["ledger"] for each in given.declared("budget")]
    if not ledgers:
        given.found_none("worker has published a budget")
        return
    given.found_none(f"such spend{f' for {scope_words(words.labels)}' if words.labels else ''}")
    kinds = {f"{period} per {', '.join(per)}" if per else period for _, period, *_, per in ledgers}
    note(f"The workers' budgets are: {'; '.join(sorted(kinds))}.")


def _forecast_row(entry: Forecast) -> tuple[object, ...]:
    wait = time_until(entry.limit_reached_at)
    amounts = (amount(entry.unit, each) for each in (entry.limit, entry.spent, entry.projected))
    runs_out = wait and (Styled("now", "red") if wait == "0s" else Styled(f"in {wait}", "yellow"))
    name = budget_name(entry.period, entry.unit)
    return name, scope_words(entry.scope), *amounts, runs_out, time_until(entry.resets_at)
