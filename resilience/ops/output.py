"""What the subcommands print. Users' text stays text: it is never markup or a terminal escape."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

_PIPE_WIDTH = 100_000


class Code(IntEnum):
    """Exit codes."""

    FAILED = 1
    """It ran and the answer is no: a check failed, nothing was found, or the user declined."""
    USAGE = 2
    """An argument or the config file is wrong."""
    UNAVAILABLE = 3
    """The store or the history cannot be reached."""


class CommandError(Exception):
    """Ends the command with one line and an exit code."""

    def __init__(self, message: str, code: Code = Code.FAILED) -> None:
        super().__init__(message)
        self.code = code


class Styled(NamedTuple):
    """A table's cell with a rich style, such as "red"."""

    text: str
    style: str


def printable(value: object) -> str:
    """Text with its control characters spelt out."""
    text = str(value)
    return text if text.isprintable() else "".join(map(_spelt_out, text))


def say(message: str, colour: str | None = None) -> None:
    """One line of the result."""
    typer.secho(printable(message), fg=colour)


def note(message: str, colour: str | None = "yellow") -> None:
    """One line beside the result, on standard error so that a pipe gets only the result."""
    typer.secho(printable(message), fg=colour, err=True)


def print_json(value: object) -> None:
    """Money is a decimal string, so that it stays exact. Times are ISO 8601."""
    typer.echo(json.dumps(value, indent=2, default=json_ready))


def json_ready(value: Any) -> Any:
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(value)


def console() -> "Console":
    """In a pipe no line is wrapped, so that grep finds whole rows."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def text(cell: object) -> "Text":
    """Any value for rich to show. None is a dash."""
    from rich.text import Text

    if isinstance(cell, Styled):
        return Text(printable(cell.text), cell.style)
    return cell if isinstance(cell, Text) else Text("-" if cell is None else printable(cell))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A heading that starts with ">" is of a column of figures, set to the right and kept whole."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        figures = heading.startswith(">")
        justify: Any = "right" if figures else "left"
        made.add_column(
            text(heading.lstrip(">")), justify=justify, no_wrap=figures, overflow="fold"
        )
    for row in rows:
        made.add_row(*map(text, row))
    return made


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console().print(table(headings, rows))


def confirm(question: str, yes: bool) -> None:
    """Go on only if `--yes` was given or the user agrees."""
    if yes:
        return
    try:
        agreed = typer.confirm(printable(question), err=True)
    except typer.Abort:
        raise CommandError("Nothing was changed. Give --yes to go on without asking.") from None
    if not agreed:
        raise CommandError("Nothing was changed.")


def _spelt_out(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()
