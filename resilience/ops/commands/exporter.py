"""`resilience exporter`."""

import signal
import threading
from contextlib import suppress
from typing import Annotated

import typer

from resilience.ops.invocation import invocation
from resilience.ops.output import CommandError, say

app = typer.Typer()


@app.command()
def exporter(
    ctx: typer.Context,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other hosts.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT")] = 9464,
    top: Annotated[
        int, typer.Option(min=0, metavar="N", help="Add each budget's N biggest spenders.")
    ] = 0,
) -> None:
    """Serve the fleet's breaker and budget gauges to Prometheus."""
    from prometheus_client import start_http_server

    from resilience import fleet_registry

    given = invocation(ctx)
    try:
        server, _ = start_http_server(port, host, registry=fleet_registry(given.stack, top=top))
    except OSError as error:
        raise CommandError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # As a container's first process, it would otherwise ignore the signal to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        say(f"Serving {given.place} at http://{host}:{server.server_port}/metrics")
        threading.Event().wait()
    server.shutdown()
    server.server_close()
