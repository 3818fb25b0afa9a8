import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from resilience import metrics_registry
from tests.deploy.files import DEPLOY, PANELS, RULES, SCRAPING, SERVICES

RULE_TESTS = Path(__file__).with_name("rules_test.yml")


@pytest.mark.parametrize(
    "arguments",
    [("check", "config", DEPLOY / "prometheus/prometheus.yml"), ("test", "rules", RULE_TESTS)],
    ids=["config", "rules"],
)
def test_promtool_passes(arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_rule_has_a_test():
    assert set(re.findall(r"alertname: (\w+)", RULE_TESTS.read_text())) == set(RULES)


def test_every_metric_in_a_query_exists():
    served = generate_latest(metrics_registry()).decode()
    queries = [*RULES.values(), *(each["expr"] for panel in PANELS.values() for each in panel)]
    used = re.findall(r"(resilience_\w+?)(?:_bucket|_count)?\b", " ".join(queries))

    assert set(used) <= set(re.findall(r"# TYPE (\w+)", served))


def test_ports_are_on_localhost_and_passwords_have_no_default():
    ports = [port for service in SERVICES.values() for port in service["ports"]]
    passwords = re.findall(r"\$\{\w*PASSWORD(..)", (DEPLOY / "compose.yaml").read_text())

    assert all(port.startswith("127.0.0.1:") for port in ports)
    assert set(passwords) == {":?"}


def test_mounts_exist_and_prometheus_scrapes_the_ports_that_are_served():
    mounts = [each for service in SERVICES.values() for each in service.get("volumes", ())]
    assert all((DEPLOY / each.split(":")[0]).is_dir() for each in mounts if each.startswith("."))
    for job in SCRAPING["scrape_configs"]:
        name, port = job["static_configs"][0]["targets"][0].split(":")
        command = SERVICES[name]["command"]
        assert command[command.index("--port") + 1] == port
