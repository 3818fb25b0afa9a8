"""`resilience dashboard`."""

from typing import Annotated

import typer

from resilience.ops.history_commands.shared import opened

app = typer.Typer()


@app.command()
def dashboard(
    ctx: typer.Context,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other hosts.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT")] = 8765,
) -> None:
    """Serve the dashboard. It prints its token, unless RESILIENCE_DASHBOARD_TOKEN sets one."""
    from resilience.ops.dashboard.server import serve

    with opened(ctx) as stack:
        serve(stack, host, port)
