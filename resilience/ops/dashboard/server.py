"""Serves the dashboard from the command line."""

import os
import secrets
import signal
import socket
from contextlib import suppress

import uvicorn

from resilience.ops.dashboard.app import dashboard_app
from resilience.ops.output import CommandError, note, say
from resilience.stack import Stack

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def serve(stack: Stack, host: str, port: int) -> None:
    """Until it is interrupted."""
    chosen = os.environ.get("RESILIENCE_DASHBOARD_TOKEN")
    token = chosen or secrets.token_urlsafe(24)
    app = dashboard_app(stack, token=token)
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise CommandError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    if host not in _LOOPBACK:
        note("Other hosts can reach this port, and it speaks plain HTTP: put TLS in front of it.")
    address = f"http://{name}:{listener.getsockname()[1]}/"
    # So that a signal to stop leaves through the callers' `with` blocks.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, suppress(KeyboardInterrupt):
        say(f"Dashboard: {address}" if chosen else f"Dashboard: {address}?token={token}")
        say(f"Token: {'the one in RESILIENCE_DASHBOARD_TOKEN' if chosen else token}")
        # An access log would have the token in it.
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
        uvicorn.Server(config).run([listener])
