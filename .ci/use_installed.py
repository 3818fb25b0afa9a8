"""Uses the files that the demo does not: the history's migrations and the dashboard's templates."""

from starlette.testclient import TestClient

from resilience import Budget, Stack
from resilience.ops.dashboard import dashboard_app
from resilience.testing import FakeProvider

with Stack(Budget(daily=1)) as stack, FakeProvider() as provider:
    stack.wrap(provider.openai()).responses.create(model="gpt-4o", input="Hello")
    assert stack.history.count() == 1
    browser = TestClient(dashboard_app(stack, authorize=lambda _: True))
    assert "gpt-4o" in browser.get("/calls").raise_for_status().text
    browser.get("/style.css").raise_for_status()
