"""The dashboard: server-rendered pages, with no script and nothing loaded from elsewhere."""

from resilience.ops.dashboard.app import dashboard_app

__all__ = ["dashboard_app"]
