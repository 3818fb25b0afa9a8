"""Runs the example app under gunicorn, with made-up users and a fake provider."""

import argparse
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from resilience.testing import FakeProvider, Reply

USERS = 5
TENANTS = {"acme": 6, "globex": 3, "initech": 1}
OUTAGE_EVERY, OUTAGE_LASTS = 300, 45


def answer(request):
    """Now and then an error, and every five minutes an outage of gpt-4o."""
    outage = request.model == "gpt-4o" and time.time() % OUTAGE_EVERY < OUTAGE_LASTS
    if outage or random.random() < 0.03:
        return Reply(status=503)
    return Reply(
        chunks=20,
        input_tokens=random.randint(15, 40),
        output_tokens=random.randint(20, 100),
        delay=random.uniform(0.1, 0.8),
    )


def use(port):
    while True:
        [tenant] = random.choices(list(TENANTS), list(TENANTS.values()))
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        with suppress(OSError, HTTPException):  # the app may still be starting
            connection.request("GET", f"/chat?tenant={tenant}{random.choice(['', '&stream=1'])}")
            connection.getresponse().read()
        connection.close()
        time.sleep(random.uniform(0, 4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", choices=["127.0.0.1", "0.0.0.0"])
    parser.add_argument("--port", default=8000, type=int)
    options = parser.parse_args()

    with FakeProvider(keep=0) as provider:
        provider.always(answer)
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", "--bind", f"{options.host}:{options.port}"],
            cwd=Path(__file__).parent,
            env=os.environ | provider.environ(),
        )
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: server.terminate())
        for _ in range(USERS):
            threading.Thread(target=use, args=(options.port,), daemon=True).start()
        return server.wait()


if __name__ == "__main__":
    sys.exit(main())
