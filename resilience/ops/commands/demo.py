"""`resilience demo`."""

import typer

app = typer.Typer()


@app.command()
def demo() -> None:
    """Watch the real OpenAI SDK meet an outage and a budget. It needs no key and no Redis."""
    from resilience.ops.demo.story import tell

    tell()
