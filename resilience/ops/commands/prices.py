"""`resilience prices`."""

from decimal import Decimal
from typing import Annotated

import typer

from budgets.rates import FEES
from resilience.ops.invocation import invocation
from resilience.ops.output import CommandError, Json, print_json, print_table, say

app = typer.Typer(name="prices", help="See what models cost.", no_args_is_help=True)


@app.command()
def show(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Such as gpt-4o or azure/gpt-4o.")],
    as_json: Json = False,
) -> None:
    """Show a model's rates and their source. The config file's prices come first."""
    given = invocation(ctx)
    found = given.open(store="memory://", prices=given.configured.get("prices")).price(model)
    if found is None:
        raise CommandError(
            f"{model!r} has no known price. Name it with its provider, as in azure/gpt-4o, or give "
            "it one under [prices] in the config file."
        )
    if as_json:
        print_json(found)
        return
    say(f"{found.model}, from {found.source}")
    sizes = {"Context window": found.context_window, "Longest output": found.max_output}
    for name, tokens in sizes.items():
        if tokens:
            say(f"{name}: {tokens:,} tokens")
    kinds = list({kind: None for rates in found.rates.values() for kind in rates})
    standard = found.rates["standard"]
    fees = [kind for kind in FEES if kind in standard]
    for kind in fees:
        say(f"{kind.replace('_', ' ').capitalize()}: {_rate(standard[kind])} per thousand")
    kinds = [kind for kind in kinds if kind not in fees]
    rows = [(when, *(_rate(row.get(k)) for k in kinds)) for when, row in found.rates.items()]
    say("")
    print_table(("Per million tokens", *(f">{kind.replace('_', ' ')}" for kind in kinds)), rows)


def _rate(rate: Decimal | None) -> str | None:
    if rate is None:
        return None
    dollars, _, cents = f"{rate:f}".partition(".")
    return f"${dollars}.{cents:0<2}"
