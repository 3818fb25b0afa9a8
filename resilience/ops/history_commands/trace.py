"""`resilience trace`."""

import typer

from resilience.ops.history_commands import wording
from resilience.ops.history_commands.shared import Id, opened, status
from resilience.ops.output import Json, print_json, print_table

app = typer.Typer()


@app.command()
def trace(ctx: typer.Context, id: Id, as_json: Json = False) -> None:
    """Show the whole tree that a call, run or event is in, with time and cost rolled up."""
    with opened(ctx) as stack:
        top = stack.history.trace(id)
    if as_json:
        return print_json(top)
    rows = [
        (
            *(f"{'  ' * depth}{node.kind} {node.name}", status(node.status)),
            wording.duration((node.started - top.started) * 1000),
            *(wording.duration(node.duration_ms), wording.number(node.tokens)),
            *(wording.rolled_up_cost(node), node.certainty, node.details or ""),
            *(node.id or "", node.error or ""),
        )
        for depth, node in top.walk()
    ]
    figures = (">At", ">Took", ">Tokens", ">Cost")
    print_table(("Step", "Status", *figures, "Which is", "Details", "Id", ""), rows)
