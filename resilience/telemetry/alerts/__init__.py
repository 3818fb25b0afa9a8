"""Alerts to Slack, webhooks and functions: once for the fleet, and off the caller's path."""

from resilience.telemetry.alerts.alert import EVENTS, Alert
from resilience.telemetry.alerts.callback import Callback
from resilience.telemetry.alerts.dispatch import Alerts, Outcome
from resilience.telemetry.alerts.webhooks import Slack, Webhook

__all__ = ["EVENTS", "Alert", "Alerts", "Callback", "Outcome", "Slack", "Webhook"]
