"""`resilience budgets`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, get_args

import typer

from budgets import BudgetStatus, Forecast
from budgets.ledger import Unit as LedgerUnit
from budgets.periods import PERIODS
from budgets.setting import Setting, Whose, describe
from budgets.status import forecast as project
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
    in_order,
    scope_words,
    time_until,
)
from resilience.ops.words import FREE_WORDS, By, Labels, Per, Reason, Words, label_names

app = typer.Typer(name="budgets", help="See, set and reset budgets.", no_args_is_help=True)

_SHOWN = 50

Unit = Annotated[str | None, typer.Option("--unit", metavar="UNIT", help="usd, tokens or calls.")]
All = Annotated[
    bool, typer.Option("--all", help=f"Not only each budget's {_SHOWN} biggest spenders.")
]


def _words(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, help=f"A period is one of {', '.join(PERIODS)}.")


@app.command(context_settings=FREE_WORDS)
def status(
    ctx: typer.Context, labels: Labels = None, everything: All = False, as_json: Json = False
) -> None:
    """Show what is spent, held and left."""
    given, words = invocation(ctx), Words.read(labels, PERIODS)
    _report(given, _entries(given, words, everything or as_json), words, as_json)


@app.command(context_settings=FREE_WORDS)
def top(
    ctx: typer.Context,
    which: Annotated[list[str] | None, _words("[PERIOD] [LABEL] [N]")] = None,
    per: Annotated[
        str | None, typer.Option("--per", "--by", metavar="LABEL", help="Such as tenant.")
    ] = None,
    most: Annotated[
        int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many of each budget.")
    ] = 10,
    as_json: Json = False,
) -> None:
    """Show the biggest spenders of each budget that is kept per label."""
    given, rest = invocation(ctx), []
    labels = {name for each in given.reader.budgets.known() for name in each.ledger.per}
    for word in which or ():
        if word.isdecimal():
            most = int(word)
        elif word in labels:
            per = word
        else:
            rest.append(word)
    words = Words.read(rest, PERIODS)
    if words.labels:
        raise ValueError("`top` takes no labels. For one scope, use `budgets status`.")
    _report(given, given.budgets.top(most, period=words.only_name(), per=per), words, as_json)


@app.command(context_settings=FREE_WORDS)
def forecast(
    ctx: typer.Context, labels: Labels = None, everything: All = False, as_json: Json = False
) -> None:
    """Show where spending is heading, at its average rate so far."""
    given, words = invocation(ctx), Words.read(labels, PERIODS)
    found = _entries(given, words, everything or as_json)
    now = datetime.fromtimestamp(given.reader._setup.namespace.now(), UTC)
    entries = [project(each, now) for each in in_order(found)]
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
    limits = words.amounts("budgets set daily 50 tenant=acme")
    whose, declared = Whose.read(words.labels, label_names(per)), given.reader.budgets.known()
    if unit not in (None, *get_args(LedgerUnit)):
        raise ValueError(f"--unit is 'usd', 'tokens' or 'calls', not {unit!r}.")
    # All are checked before any is set.
    settings = [Setting.find(declared, period, unit, whose) for period in limits]
    amounts = [each.checked(limits[each.period]) for each in settings]
    budgets = given.stack.budgets
    before = budgets.status(**words.labels) if words.labels else []
    if "*" in words.labels.values() and all(each.is_idle for each in before):
        raise ValueError(f"To set it for each value, give --per {','.join(words.labels)}.")
    if not declared:
        _found_none(given, words)
    _warn_if_idle(before, words)
    for each, limit in zip(settings, amounts, strict=True):
        budgets.set(each.period, limit, **_options(whose, unit, reason, by))
        say(f"Set the {each.words(limit)}, in {given.place}.")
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
    whose = Whose.read(words.labels, label_names(per))
    what = f"{period} limit for {whose}"
    if not given.reader.budgets.unset(period, **_options(whose, unit, reason, by)):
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
    before = budgets.status(period, **words.labels)
    if not before:
        _found_none(given, words)
        raise CommandError("Nothing was changed.")
    _warn_if_idle(before, words)
    what = "what is unconfirmed" if unconfirmed else "the spend"
    count = f"{len(before):,} {'entry' if len(before) == 1 else 'entries'}"
    if not yes:
        budget_table(before[:_SHOWN]).print()
    confirm(f"Zero {what} in {count}, in {given.place}?", yes)
    budgets.reset(period, unconfirmed_only=unconfirmed, reason=reason, by=by, **words.labels)
    say(f"Zeroed {what} in {count}.")


def _entries(given: Invocation, words: Words, everything: bool) -> list[BudgetStatus]:
    period, budgets = words.only_name(), given.budgets
    if words.labels or everything:
        return budgets.status(period, **words.labels)
    entries = budgets.overview(_SHOWN)
    if len(budgets.overview(_SHOWN + 1)) > len(entries):
        note(f"These are each budget's {_SHOWN} biggest spenders. --all shows the rest.")
    return [each for each in entries if period in (None, each.period)]


def _options(whose: Whose, unit: str | None, reason: str | None, by: str | None) -> dict[str, Any]:
    return whose.labels | {"unit": unit, "per": whose.per, "reason": reason, "by": by}


def _warn_if_idle(entries: Sequence[BudgetStatus], words: Words) -> None:
    if words.labels and entries and all(each.is_idle for each in entries):
        note(f"Nothing is spent for {scope_words(words.labels)} at present. Is it spelt right?")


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
    if declared := given.reader.budgets.known():
        given.found_none(f"such spend{f' for {scope_words(words.labels)}' if words.labels else ''}")
        note(f"The workers' budgets are: {describe(declared)}.")
    else:
        given.found_none("worker has published a budget")
        note("A worker publishes its limits with its first call, scrape or status read.")


def _forecast_row(entry: Forecast) -> tuple[object, ...]:
    wait = time_until(entry.limit_reached_at)
    amounts = (amount(entry.unit, each) for each in (entry.limit, entry.spent, entry.projected))
    runs_out = wait and (Styled("now", "red") if wait == "0s" else Styled(f"in {wait}", "yellow"))
    name = budget_name(entry.period, entry.unit)
    return name, scope_words(entry.scope), *amounts, runs_out, time_until(entry.resets_at)
