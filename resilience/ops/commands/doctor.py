"""`resilience doctor`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from resilience.config.checks import Check, fallback_models
from resilience.config.problems import ConfigError
from resilience.ops.invocation import Invocation, invocation
from resilience.ops.output import Code, Json, Styled, print_json, print_table
from resilience.stack import Stack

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
    checks = list(_checks(invocation(ctx), models or []))
    if as_json:
        print_json(checks)
    else:
        rows = [(c.name, Styled(c.result, _COLOURS[c.result]), c.detail) for c in checks]
        print_table(("Check", "Result", "Detail"), rows)
    if any(each.result == "failed" or (strict and each.result != "ok") for each in checks):
        raise typer.Exit(Code.FAILED)


def _checks(given: Invocation, models: list[str]) -> Iterator[Check]:
    prices = None
    if given.has_config:
        try:
            # The file's own stack stays off the store, where it would publish the file's limits.
            layers = Stack.from_file(given.config).layers
        except ConfigError as error:
            yield Check("config", "failed", str(error))
        else:
            names = " > ".join(type(each).__name__ for each in layers)
            yield Check("config", "ok", names or "no layers")
            prices, models = given.configured.get("prices"), [*models, *fallback_models(layers)]
    try:
        with given.open(prices=prices) as stack:
            yield from stack.doctor(*models)
    except ConfigError:
        pass  # It is reported above.
    except ValueError as error:
        yield Check("store", "failed", str(error))
