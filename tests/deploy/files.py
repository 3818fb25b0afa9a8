"""The files under deploy/, read."""

import json
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"

SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
SCRAPING = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/llm-resilience.json").read_text())

[_group] = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for rule in _group["rules"]}
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}
