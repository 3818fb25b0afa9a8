"""What the subcommands print. Users' text stays text: it is never markup or a terminal escape."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions
    from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

_PIPE_WIDTH = 100_000
_MOST_RICH_ROWS = 1000
_LEAST_WIDTH = 13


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

    return Text(_words(cell), cell.style if isinstance(cell, Styled) else "")


class Table:
    """A heading that starts with ">" is of a column of figures, set to the right and kept whole."""

    def __init__(
        self, headings: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
    ) -> None:
        self._headings = [printable(heading.removeprefix(">")) for heading in headings]
        self._figures = [heading.startswith(">") for heading in headings]
        self._rows = [[*row, *[""] * (len(headings) - len(row))] for row in rows]
        self._caption = caption
        self._words = [self._headings, *([_words(cell) for cell in row] for row in self._rows)]
        self._widths = [max(map(len, column)) for column in zip(*self._words, strict=True)]

    def print(self) -> None:
        """A pipe gets plain lines, and so does a table too long for rich to lay out quickly."""
        if sys.stdout.isatty() and len(self._rows) <= _MOST_RICH_ROWS:
            console().print(self)
            return
        columns = zip(self._figures, self._widths, strict=True)
        form = "  ".join(f"{{:{'>' if figures else '<'}{width}}}" for figures, width in columns)
        lines = [form.format(*row).rstrip() for row in self._words]
        typer.echo("\n".join([*lines, self._caption] if self._caption else lines))

    def __rich_console__(self, _: "Console", options: "ConsoleOptions") -> Iterator[Any]:
        columns = zip(self._figures, self._widths, strict=True)
        least = [width if figures else min(width, _LEAST_WIDTH) for figures, width in columns]
        if sum(least) + 2 * (len(least) - 1) <= options.max_width:
            yield self._grid(least, options.max_width)
        else:
            yield from map(self._paragraph, self._rows)
        if self._caption:
            yield text(Styled(self._caption, "dim"))

    def _grid(self, least: list[int], room: int) -> Any:
        from rich.table import Table as Grid

        widths = [min(width, room) for width in self._widths]
        while sum(widths) + 2 * (len(widths) - 1) > room:
            widths[max(range(len(widths)), key=lambda at: widths[at] - least[at])] -= 1
        grid = Grid(box=None, pad_edge=False, header_style="bold")
        for heading, figures, width in zip(self._headings, self._figures, widths, strict=True):
            justify: Any = "right" if figures else "left"
            grid.add_column(text(heading), justify=justify, width=width, overflow="fold")
        for row in self._rows:
            grid.add_row(*map(text, row))
        return grid

    def _paragraph(self, row: Sequence[object]) -> "Text":
        """A row for a terminal too narrow for columns."""
        cells = zip(self._headings, row, strict=True)
        parts = [
            text(Styled(f"{heading}: " if heading else "", "dim")) + text(cell)
            for heading, cell in cells
            if cell not in (None, "")
        ]
        return text("  ").join(parts).append("\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    Table(headings, rows).print()


def print_page(parts: Iterable[Styled | Table], clear: bool = False) -> None:
    """Lines and tables, all at once so that a screen does not flicker. A pipe needs no rich."""
    if not sys.stdout.isatty():
        for part in parts:
            if isinstance(part, Table):
                part.print()
            else:
                say(part.text)
        return
    with console() as screen:
        if clear:
            screen.clear()
        for part in parts:
            screen.print(part if isinstance(part, Table) else text(part))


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


def _words(cell: object) -> str:
    return "-" if cell is None else printable(cell.text if isinstance(cell, Styled) else cell)


def _spelt_out(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()
