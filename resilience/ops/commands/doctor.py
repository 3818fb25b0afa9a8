"""`resilience doctor`."""

from typing import Annotated

import typer

from resilience.ops.checks import diagnose
from resilience.ops.invocation import invocation
from resilience.ops.output import Code, Json, Styled, print_json, print_table

app = typer.Typer()

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@app.command()
def doctor(
    ctx: typer.Context,
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="More models to price.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: Json = False,
) -> None:
    """Check the config, the store, Redis's settings and prices."""
    checks = list(diagnose(invocation(ctx), models or ()))
    if as_json:
        print_json(checks)
    else:
        rows = [(c.name, Styled(c.result, _COLOURS[c.result]), c.detail) for c in checks]
        print_table(("Check", "Result", "Detail"), rows)
    if any(each.result == "failed" or (strict and each.result != "ok") for each in checks):
        raise typer.Exit(Code.FAILED)
