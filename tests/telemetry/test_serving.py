"""The metrics apps, in one process and under a real gunicorn."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import FastAPI

from resilience import Budget, Stack, metrics_asgi_app
from tests.servers import RedisServer, free_port, is_listening, wait_until
from tests.telemetry.scrapes import Scrape, caller

APP = """
import os, pathlib, time
from resilience import Breaker, Budget, Stack, Usage, metrics_wsgi_app, report_usage

stack = Stack(Breaker(), Budget(total=400, unit="calls"), max_label_values=10, history=False)
metrics = metrics_wsgi_app()

@stack
def ask(model):
    report_usage(Usage(input_tokens=10, output_tokens=5))

def app(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return metrics(environ, start_response)
    # Each worker takes one request, and holds it until all have one.
    pathlib.Path(f"{os.getpid()}.arrived").touch()
    while len(list(pathlib.Path().glob("*.arrived"))) < 4:
        time.sleep(0.01)
    ask("shared")
    for number in range(24):
        ask(f"model-{os.getpid()}-{number}")
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
"""


@pytest.fixture
def gunicorn(tmp_path, store):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "counts").mkdir()
    port = free_port()
    options = ["-w", "4", "-b", f"127.0.0.1:{port}", "--preload", "--no-control-socket"]
    settings = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "counts"), "RESILIENCE_STORE": store}
    command = [sys.executable, "-m", "gunicorn", *options, "app:app"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings) as server:
        try:
            wait_until(lambda: is_listening(port), 60, "gunicorn")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_every_worker_reports_the_sum_of_all(gunicorn, store):
    def get(path):
        return httpx.get(gunicorn + path, timeout=60).raise_for_status().text

    def check(breaker):
        with ThreadPoolExecutor(4) as pool:
            texts = list(pool.map(get, ["/metrics"] * 4))
        for scrape in (Scrape("default", text=text) for text in texts):
            assert scrape.total("calls_total") == scrape.one("budget_spent") == 100
            assert scrape.total("call_duration_seconds_count") == 100
            assert scrape.total("tokens_total") == 1500
            assert scrape.one("breaker_state", model="shared") == breaker
            assert len(scrape.values_of("model")) == 11

    with ThreadPoolExecutor(4) as pool:
        workers = {int(pid) for pid in pool.map(get, ["/work"] * 4)}
    assert len(workers) == 4
    check(breaker=0)

    os.kill(workers.pop(), signal.SIGKILL)
    with Stack(store=store) as operator:
        operator.breakers.open("shared")
    check(breaker=2)


@pytest.mark.parametrize("how", ["mount", "add_route"])
async def test_the_asgi_app_leaves_the_event_loop_free(make_local_stack, namespace, how):
    app = FastAPI()
    getattr(app, how)("/metrics", metrics_asgi_app())
    transport = httpx.ASGITransport(app)
    with RedisServer() as redis:
        options = {"store": redis.url, "store_timeout": 30, "namespace": namespace}
        stack = make_local_stack(Budget(total=1), **options)
        caller(stack)()
        redis.freeze()
        # Only a loop that is running can let the store answer.
        asyncio.get_running_loop().call_later(0.2, redis.thaw)
        async with httpx.AsyncClient(transport=transport, follow_redirects=True) as client:
            response = await client.get("http://app/metrics")
        stack.close()

    scrape = Scrape(namespace, text=response.text)
    assert (scrape.total("calls_total"), scrape.one("store_up")) == (1, 1)
