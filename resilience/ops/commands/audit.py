"""`resilience audit`."""

from typing import Annotated

import typer

from resilience.ops.invocation import invocation
from resilience.ops.output import Json, print_json, print_table

app = typer.Typer()


@app.command()
def audit(
    ctx: typer.Context,
    most: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many.")] = 50,
    as_json: Json = False,
) -> None:
    """List what was changed by hand: when, by whom and why."""
    given = invocation(ctx)
    changes = given.reader.audit(most)
    if as_json:
        print_json(changes)
    elif changes:
        rows = [
            (f"{c.time:%Y-%m-%d %H:%M:%S}", c.by, c.action, c.target, c.reason) for c in changes
        ]
        print_table((">When (UTC)", "Who", "Did", "What", "Why"), rows)
    if not changes:
        given.found_none("change has been made by hand")
