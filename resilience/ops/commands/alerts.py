"""`resilience alerts`."""

import typer

from resilience.ops.invocation import invocation
from resilience.ops.output import Code, CommandError, Json, print_json, say

app = typer.Typer(name="alerts", help="Check that alerts arrive.", no_args_is_help=True)


@app.command("test")
def send_test(ctx: typer.Context, as_json: Json = False) -> None:
    """Send a test message to each destination in the config file."""
    given = invocation(ctx)
    destinations = given.configured.get("alerts")
    if not destinations:
        raise CommandError(
            "There is no alert to test. Give --config a file that has [[alerts]].", Code.USAGE
        )
    outcomes = given.open(store="memory://", alerts=destinations).test_alerts()
    if as_json:
        print_json([each._asdict() for each in outcomes])
    for each in () if as_json else outcomes:
        if each.delivered:
            say(f"{each.destination}: delivered", "green")
        else:
            say(f"{each.destination}: not delivered: {each.error}", "red")
    if not all(each.delivered for each in outcomes):
        raise typer.Exit(Code.FAILED)
