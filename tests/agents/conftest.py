import asyncio

import pytest

from resilience.agents import Agent


@pytest.fixture(params=["threads", "tasks"])
def start(request):
    """`start(workflow, input)`, by a plain call and through `acall` in turn."""
    if request.param == "threads":
        return lambda workflow, *args, **fields: workflow(*args, **fields)
    return lambda workflow, *args, **fields: asyncio.run(workflow.acall(*args, **fields))


@pytest.fixture
def agent(provider):
    """`agent(name, *parameters, **settings)`: its prompt is its parameters' values."""
    import litellm  # noqa: F401  Its import takes seconds, which would count against deadlines.

    def make(name, *parameters, **settings):
        usual = {
            "model": "gpt-4o",
            "user_prompt": "|".join(f"{{{each}}}" for each in parameters or ["text"]),
            "__annotations__": dict.fromkeys(parameters or ["text"], str),
        }
        return type(name, (Agent,), usual | settings)

    return make


@pytest.fixture
def prompts(provider):
    return lambda: [each.body["messages"][-1]["content"] for each in provider.requests]
