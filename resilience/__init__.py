"""Timeouts, fallbacks, retries, breakers, rate limits and budgets around any LLM client."""

from budgets import Budget, BudgetStatus, BudgetTracker, Forecast, Price, Usage
from resilience.clients.custom import register_client
from resilience.config.problems import ConfigError
from resilience.core.call import Call
from resilience.core.errors import (
    BudgetExceededError,
    CircuitOpenError,
    DeadlineExceededError,
    MissingLabelError,
    RateLimitExceededError,
    RefusedError,
    ResilienceError,
    StoreUnavailableError,
    StreamInterruptedError,
    UnknownPriceError,
)
from resilience.core.events import Event
from resilience.core.records import AttemptRecord, CallRecord, last_call
from resilience.core.route import Target
from resilience.core.scope import context
from resilience.decorator import report_usage
from resilience.engine.runs import Run
from resilience.gates.breaker import Breaker
from resilience.gates.breakers import BreakerStatus
from resilience.gates.limits import LimitStatus
from resilience.gates.rate_limit import RateLimit
from resilience.history.errors import HistoryUnavailableError, NotInHistoryError, ReplayError
from resilience.history.options import History
from resilience.middleware.cache import Cache
from resilience.middleware.fallback import Fallback
from resilience.middleware.retry import Retry
from resilience.middleware.timeout import Timeout
from resilience.stack import Stack
from resilience.telemetry.alerts import Alert, Callback, Slack, Webhook
from resilience.telemetry.metrics.registry import (
    fleet_registry,
    metrics_asgi_app,
    metrics_registry,
    metrics_wsgi_app,
)
from resilience.telemetry.otel import OpenTelemetrySink
from resilience.telemetry.recorder import Recorder
from resilience.telemetry.sinks import JsonLinesSink, LoggingSink

__all__ = [
    "Alert",
    "AttemptRecord",
    "Breaker",
    "BreakerStatus",
    "Budget",
    "BudgetExceededError",
    "BudgetStatus",
    "BudgetTracker",
    "Cache",
    "Call",
    "CallRecord",
    "Callback",
    "CircuitOpenError",
    "ConfigError",
    "DeadlineExceededError",
    "Event",
    "Fallback",
    "Forecast",
    "History",
    "HistoryUnavailableError",
    "JsonLinesSink",
    "LimitStatus",
    "LoggingSink",
    "MissingLabelError",
    "NotInHistoryError",
    "OpenTelemetrySink",
    "Price",
    "RateLimit",
    "RateLimitExceededError",
    "Recorder",
    "RefusedError",
    "ReplayError",
    "ResilienceError",
    "Retry",
    "Run",
    "Slack",
    "Stack",
    "StoreUnavailableError",
    "StreamInterruptedError",
    "Target",
    "Timeout",
    "UnknownPriceError",
    "Usage",
    "Webhook",
    "context",
    "fleet_registry",
    "last_call",
    "metrics_asgi_app",
    "metrics_registry",
    "metrics_wsgi_app",
    "register_client",
    "report_usage",
]
