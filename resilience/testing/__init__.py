"""Test support: a scripted provider on loopback, and a clock that moves when told to."""

from resilience.testing.clock import TestClock
from resilience.testing.provider import FakeProvider
from resilience.testing.reply import Reply, ToolCall
from resilience.testing.request import Request

__all__ = ["FakeProvider", "Reply", "Request", "TestClock", "ToolCall"]
