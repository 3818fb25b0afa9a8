"""Metrics, alerts and sinks: all that observes calls from off their path."""
