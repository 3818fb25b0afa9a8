import uuid

import pytest


@pytest.fixture
def namespace():
    """Counters last as long as the process, so each test counts in a namespace of its own."""
    return uuid.uuid4().hex
