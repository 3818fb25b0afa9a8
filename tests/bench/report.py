"""What a section reports, and its Markdown form."""

from dataclasses import dataclass, field
from importlib import import_module


@dataclass
class Table:
    title: str
    header: tuple[str, ...]
    rows: list[tuple] = field(default_factory=list)

    def add(self, *cells):
        self.rows.append(cells)

    def __str__(self):
        rows = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        return "\n".join([f"**{self.title}**", "", *lines])


class Goals(Table):
    def __init__(self):
        super().__init__("Goals", ("Figure", "Goal", "Measured", "Result"))

    def check(self, figure, goal, measured, met):
        self.add(figure, goal, measured, "met" if met else "short")

    def share(self, figure, ours, theirs, most):
        """Ours should be no more than this share of theirs."""
        clear = ours >= 0 and theirs > 0  # Nothing adds less than no time.
        measured = percent(ours, theirs) if clear else "lost in noise"
        self.check(figure, f"≤ {most:.0%}", measured, clear and ours <= most * theirs)


def micros(seconds, digits=0):
    return f"{seconds * 1e6:,.{digits}f}"


def millis(seconds):
    return f"{seconds * 1e3:,.1f} ms"


def percent(part, whole):
    return f"{part / whole:.1%}"


def mode(is_async):
    return "async" if is_async else "sync"


def print_section(name, quick):
    """A section's `run` yields tables."""
    tables = import_module(f"tests.bench.{name.replace('-', '_')}").run(quick)
    printed = []
    for table in tables:
        print(table, end="\n\n", flush=True)
        printed.append(str(table))
    return "\n\n".join(printed)
