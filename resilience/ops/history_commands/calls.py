"""`resilience calls`."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO, cast

import typer

from budgets import Budget
from resilience.core.records import CallRecord
from resilience.history.plain import plain
from resilience.ops.history_commands import wording
from resilience.ops.history_commands.shared import Id, filtered, opened, status
from resilience.ops.output import (
    CommandError,
    Json,
    Yes,
    confirm,
    note,
    print_json,
    print_table,
    printable,
    say,
)

if TYPE_CHECKING:
    from resilience.history.calls import Calls
    from resilience.history.stored import StoredCall

app = typer.Typer(
    name="calls", help="Find, export, replay and purge stored calls.", no_args_is_help=True
)


@app.command("list")
@filtered
def list_calls(
    calls: "Calls",
    limit: Annotated[int, typer.Option(metavar="N", help="How many.")] = 20,
    before: Annotated[str | None, typer.Option(metavar="ID", help="Older than this call.")] = None,
    as_json: Json = False,
) -> None:
    """List calls, newest first."""
    found = calls.latest(limit, before=before)
    if as_json:
        return print_json(found)
    if not found:
        return note(f"No calls match in namespace {calls.namespace!r} of {calls.location}.")
    headings = ("Id", "Started (UTC)", "Status", "Model", "Tenant", "Agent")
    rows = [
        (
            *(call.id, wording.when(call.started), status(call.status)),
            *(call.chosen_model or call.model, *map(call.labels.get, ("tenant", "agent"))),
            *(wording.number(call.total_tokens), wording.cost(call)),
            *(wording.duration(call.duration_ms), ", ".join(wording.remarks(call))),
        )
        for call in found
    ]
    print_table((*headings, ">Tokens", ">Cost", ">Took", ""), rows)


@app.command()
def show(ctx: typer.Context, id: Id, as_json: Json = False) -> None:
    """Show one call, with its attempts and whatever else was stored."""
    with opened(ctx) as stack:
        call, replays = stack.history.get(id), stack.history.replays(id)
    content = {"request": call.request, "reply": call.reply}
    if as_json:
        return print_json(call.to_dict() | content | {"replays": replays})
    facts = wording.facts(call) | ({"Replays": ", ".join(replays)} if replays else {})
    print_table(("Call", call.id), [("Status", status(call.status)), *facts.items()])
    _print_attempts(call)
    for title, value in {"metadata": call.metadata, **content}.items():
        _print_value(title.title(), value)


@app.command()
@filtered
def export(
    calls: "Calls",
    format: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option(help="By default jsonl, or csv for a file named so."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Else standard output.")
    ] = None,
    content: Annotated[
        bool, typer.Option("--content", help="Add stored requests and replies.")
    ] = False,
) -> None:
    """Write a row a call, oldest first."""
    from resilience.history.export import export as write

    format = format or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")
    total = calls.count()  # This also fails before a file is replaced, if the database is away.
    with _destination(output) as file:
        watched = sys.stderr.isatty() and not file.isatty()
        count = write(_with_progress(calls, total) if watched else calls, file, format, content)
    if output is not None:
        note(f"Wrote {count:,} calls to {output}.", None)


@app.command()
def replay(
    ctx: typer.Context,
    id: Id,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="On another model.")] = None,
    as_json: Json = False,
) -> None:
    """Send a stored request again. It is paid for, within the config file's budgets."""
    with opened(ctx, to_make_calls=True) as stack:
        original = stack.history.get(id)
        if not (original.why_not_replayable or any(isinstance(x, Budget) for x in stack.layers)):
            note(
                f"No budget limits or counts this paid call, which cost {wording.cost(original)} "
                "the first time. Give --config with your budgets to apply them."
            )
        try:
            replayed = stack.history.replay(id, model=model)
        except Exception as error:
            if (record := getattr(error, "record", None)) is None or not record.attempts:
                raise
            # The provider's own message may quote a key.
            raise CommandError(f"The replay, call {record.id}, failed: {record.error}") from None
    new, reply = replayed.record, plain(replayed.reply, 10**8)
    if as_json:
        return print_json(new.to_dict() | {"reply": reply})
    say(f"Call {new.id} replays {id}, which cost {wording.cost(original)}.")
    _print_attempts(new)
    _print_value("Reply", reply)


@app.command()
@filtered
def purge(
    calls: "Calls",
    details: Annotated[
        bool, typer.Option("--details", help="Only requests, replies, metadata and events' data.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete the calls that match, and their events. With no filter, that is all of them."""
    what = "the details of " if details else ""
    where = f"in namespace {calls.namespace!r} of {calls.location}"
    confirm(f"Delete {what}{calls.count():,} calls and their events {where}?", yes)
    count = calls.purge(details_only=details)
    print_json({"calls": count}) if as_json else say(f"Deleted {what}{count:,} calls.")


def _print_attempts(call: CallRecord) -> None:
    rows = [
        (
            *(number, each.model, each.error or "ok", wording.duration(each.wait_ms)),
            *(wording.duration(each.duration_ms), each.usage and each.usage.total_tokens),
            *(wording.cost(each), each.request_id),
        )
        for number, each in enumerate(call.attempts, 1)
    ]
    if rows:
        say("")
        figures = (">Waited", ">Took", ">Tokens", ">Cost")
        print_table(("Attempt", "Model", "Outcome", *figures, "Request id"), rows)


def _print_value(title: str, value: Any) -> None:
    if value is not None:
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        for line in ("", f"{title}:", *text.split("\n")):
            say(line)


class _Terminal:
    """Takes an export a row at a time, and obeys no control character in a label."""

    def write(self, row: str) -> None:
        typer.echo(printable(row.rstrip("\r\n")))

    def isatty(self) -> bool:
        return True


@contextmanager
def _destination(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield cast(TextIO, _Terminal()) if sys.stdout.isatty() else sys.stdout
        return

    def for_its_owner(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600)

    with open(path, "w", encoding="utf-8", newline="", opener=for_its_owner) as file:
        yield file


def _with_progress(calls: "Calls", total: int) -> "Iterable[StoredCall]":
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield from progress.track(calls, total, description="Exporting")
