"""A real Prometheus scrapes the example app's workers and the exporter, over a real Redis."""

import copy
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import yaml
from pytest import approx  # noqa: PT013

from resilience import Stack
from resilience.testing import FakeProvider, Reply
from tests.deploy.files import DASHBOARD, DEPLOY, PANELS, RULES, SCRAPING, SERVICES
from tests.servers import RedisServer, free_port, is_listening, wait_until

BIN = Path(sys.executable).parent
MAIN, SPARE = "gpt-4o", "gpt-4o-mini"
ANSWER = Reply(input_tokens=20, output_tokens=100, chunks=2, delay=0.11)
MAIN_COST, SPARE_COST = 0.00105, 0.000063
SPENT = 18 * MAIN_COST + 8 * SPARE_COST


@contextmanager
def running(command, environment, cwd=DEPLOY):
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=os.environ | environment)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(30)


def on_loopback(service, port):
    """A service's command in the compose file, with this environment's programs."""
    program, *arguments = SERVICES[service]["command"]
    return [BIN / program, *arguments, "--host", "127.0.0.1", "--port", port]


class Deployment:
    def __init__(self, cleanup, folder):
        enter = cleanup.enter_context
        self.redis = enter(RedisServer(*SERVICES["redis"]["command"][1:-1], "password"))
        self.provider = enter(FakeProvider())
        self.http = enter(httpx.Client(timeout=30))
        store = self.redis.url.replace("//", "//:password@")
        self.operator = enter(Stack(store=store, history=False))
        self.ports = ports = {name: free_port() for name in ("app", "exporter", "prometheus")}

        config = copy.deepcopy(SCRAPING)
        config["global"]["scrape_interval"] = "1s"
        config["rule_files"] = [str(DEPLOY / "prometheus/rules.yml")]
        for job in config["scrape_configs"]:
            [targets] = job["static_configs"]
            targets["targets"] = [f"127.0.0.1:{ports[targets['targets'][0].split(':')[0]]}"]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

        environment = {"RESILIENCE_STORE": store, "HOME": str(folder), **self.provider.environ()}
        commands = {
            "prometheus": ["prometheus", "--config.file=prometheus.yml", "--log.level=warn"],
            "app": [BIN / "gunicorn", "--bind", f"127.0.0.1:{ports['app']}"],
            "exporter": on_loopback("exporter", ports["exporter"]),
        }
        commands["prometheus"] += [
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{ports['prometheus']}",
        ]
        self.processes = {
            name: enter(
                running(command, environment, DEPLOY / "example" if name == "app" else folder)
            )
            for name, command in commands.items()
        }
        wait_until(lambda: all(map(is_listening, ports.values())), 60, "the servers to start")

    def chat(self, count, **query):
        url = f"http://127.0.0.1:{self.ports['app']}/chat"
        with ThreadPoolExecutor(count) as pool:
            replies = pool.map(lambda _: self.http.get(url, params=query), range(count))
            return {reply.status_code for reply in replies}

    def query(self, expression, legend=""):
        """Each series' value, by its legend, as Grafana would fill it in."""
        expression = expression.replace("$namespace", "default").replace("$__rate_interval", "5m")
        url = f"http://127.0.0.1:{self.ports['prometheus']}/api/v1/query"
        reply = self.http.get(url, params={"query": expression})
        if reply.status_code == 503:  # still starting
            return {}
        values = {}
        for series in reply.raise_for_status().json()["data"]["result"]:
            labels = series["metric"]
            name = re.sub(r"\{\{(\w+)\}\}", lambda m, labels=labels: labels.get(m[1], ""), legend)
            assert name not in values, f"{expression} has two series named {name!r}"
            values[name] = float(series["value"][1])
        return values

    def scraped(self):
        """Wait until Prometheus has seen both targets as they are now."""
        fresh = f"count(timestamp(up) > {time.time() + 0.1} and up == 1)"
        wait_until(lambda: time.sleep(0.1) or self.query(fresh) == {"": 2}, 30, "a scrape")

    def panel(self, title):
        found = (self.query(each["expr"], each["legendFormat"]) for each in PANELS[title])
        values = {name: value for series in found for name, value in series.items()}
        # Counters begin at zero, so a rate of zero is no data.
        is_rate = "rate(" in PANELS[title][0]["expr"]
        return {name: value for name, value in values.items() if value or not is_rate}

    def some_of_everything(self):
        """15 calls: 9 that gpt-4o answers, 4 that fall back, and 2 that fail."""
        self.operator.breakers.close(MAIN)
        self.provider.always(ANSWER)
        assert self.chat(8, tenant="acme") == {200}  # more at once than the rate limit admits
        assert self.chat(1, tenant="globex", stream=1) == {200}
        self.provider.script(MAIN, Reply(status=400))
        assert self.chat(1, tenant="acme") == {503}
        assert self.chat(1, tenant="acme", model="unpriced") == {503}
        self.provider.always(MAIN, Reply(status=503))
        for _ in range(4):
            assert self.chat(1, tenant="globex") == {200}
        self.provider.always(MAIN, ANSWER)
        self.scraped()


class Between:
    def __init__(self, low, high=float("inf")):
        self.low, self.high = low, high

    def __eq__(self, value):
        return self.low < value <= self.high

    def __repr__(self):
        return f"({self.low}, {self.high}]"


SOME = Between(0)


def test_every_query_of_the_dashboard_and_the_rules_gives_the_expected_data(tmp_path):
    with ExitStack() as cleanup:
        live = Deployment(cleanup, tmp_path)
        live.some_of_everything()
        live.some_of_everything()  # a rate needs two samples that differ

        check_totals(live)
        check_dashboard(live)
        check_rules(live)


def check_totals(live):
    assert live.query("sum(resilience_calls_total)") == {"": 30}
    assert live.query("sum(resilience_attempts_total)") == {"": live.provider.count()}
    assert live.query("sum(resilience_cost_usd_total)") == {"": approx(SPENT)}


def check_dashboard(live):
    acme = 16 * MAIN_COST
    endpoint = live.provider.url.removeprefix("http://")
    expected = {
        "Store": {"store": 1},
        "Calls a second": {"calls": SOME},
        "Calls that fail": {"failed": Between(0.05, 0.3)},
        "Spend an hour": {"spend": SOME},
        "Spend against budget": {
            "daily spent": approx(SPENT),
            "monthly spent": approx(SPENT),
            "daily hard limit": 100,
            "monthly hard limit": 2000,
        },
        "Budgets used": {
            "daily usd, hard": approx(SPENT / 100),
            "monthly usd, hard": approx(SPENT / 2000),
        },
        "Biggest spenders' budgets used": {
            "tenant=acme, daily usd": approx(acme / 5),
            "tenant=globex, daily usd": approx((SPENT - acme) / 5),
        },
        "Calls": {f"{MAIN} success": SOME, f"{MAIN} error": SOME, "unpriced error": SOME},
        "Provider errors": {f"{MAIN} server": SOME, f"{MAIN} invalid": SOME},
        "Refusals": {f"{MAIN} breaker": SOME, "unpriced price": SOME},
        "Breakers": {f"{MAIN} {endpoint}": 2, f"{SPARE} {endpoint}": 0},
        "Fallbacks": {f"{MAIN} to {SPARE}: error": SOME},
        "Retries": {MAIN: SOME},
        "Latency": {
            f"{MAIN} p50": Between(0.1, 8),
            f"{MAIN} p95": Between(0.1, 30),
            "unpriced p50": SOME,
            "unpriced p95": SOME,
        },
        "Time to first token": {f"{MAIN} p95": Between(0.1, 30)},
        "Rate-limit waits": {f"{MAIN} p95": Between(0.05, 30)},
        "Spend an hour by model": {MAIN: SOME, SPARE: SOME},
        "Tokens a minute": {
            f"{model} {side}": SOME for model in (MAIN, SPARE) for side in ("input", "output")
        },
    }
    assert {title: live.panel(title) for title in PANELS} == expected

    variable = DASHBOARD["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert live.query(f"group by ({label}) ({metric})", "{{namespace}}") == {"default": 1}


def check_rules(live):
    def matching():
        legend = "{{model}}{{period}}{{job}}"
        found = {name: set(live.query(rule, legend)) for name, rule in RULES.items()}
        return {name: series for name, series in found.items() if series}

    expected = {
        "LLMBreakerOpen": {MAIN},
        "LLMCallsFailing": {MAIN, "unpriced"},
        "LLMFallbacksHigh": {MAIN},
        "LLMRateLimitQueueing": {MAIN},
        "LLMModelUnpriced": {"unpriced"},
    }
    assert matching() == expected

    live.provider.always(SPARE, Reply(status=401))
    assert live.chat(1, model=SPARE) == {503}
    live.operator.budgets.set("daily", SPENT)
    live.scraped()
    expected = {
        "LLMProviderRefusesKey": {SPARE},
        "LLMBudgetHigh": {"daily"},
        "LLMBudgetExhausted": {"daily"},
    } | expected
    assert matching().keys() == expected.keys()
    assert all(series <= matching()[name] for name, series in expected.items())

    live.redis.kill()
    live.processes["exporter"].terminate()
    down = {"LLMStoreDown": {""}, "LLMTargetDown": {"resilience-exporter"}}
    wait_until(lambda: time.sleep(0.2) or down.items() <= matching().items(), what=str(down))
    assert expected.keys() | down.keys() == RULES.keys()


def test_the_example_makes_its_own_traffic(redis_store, tmp_path):
    port = free_port()

    def has_answered():
        time.sleep(0.2)
        with suppress(httpx.TransportError):
            return 'status="success"' in httpx.get(f"http://127.0.0.1:{port}/metrics").text

    environment = {"RESILIENCE_STORE": redis_store, "HOME": str(tmp_path)}
    with running(on_loopback("app", port), environment) as example:
        wait_until(has_answered, 60, "a call")

    assert example.returncode == 0
    assert not is_listening(port)
