"""`resilience demo`."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def demo(
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Serve the dashboard, filled by demo traffic.")
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="The dashboard's. 0 is any.")
    ] = 0,
) -> None:
    """Watch the real OpenAI SDK meet an outage and a budget. It needs no key and no Redis."""
    if dashboard:
        from resilience.ops.dashboard.demo import show

        return show(port)
    from resilience.ops.demo.story import tell

    tell()
