"""Test support: a scripted provider, a clock that moves when told to, and `isolate`."""

from resilience.testing.clock import TestClock
from resilience.testing.isolation import Isolated, isolate
from resilience.testing.provider import FakeProvider
from resilience.testing.reply import Reply, ToolCall
from resilience.testing.request import Request

__all__ = ["FakeProvider", "Isolated", "Reply", "Request", "TestClock", "ToolCall", "isolate"]
