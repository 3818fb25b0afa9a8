"""The `resilience` command and the dashboard."""
