"""Several workers whose metrics add up, whichever of them answers a scrape."""

import os
import shutil
import tempfile

# Set before anything imports prometheus-client, and new at each start, so no old count remains.
_metrics = os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="metrics-")

wsgi_app = "app:application"
preload_app = True
workers = 4
threads = 4


def on_exit(server):
    shutil.rmtree(_metrics, ignore_errors=True)
