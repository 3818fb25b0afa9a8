"""litellm finds the fake provider through the environment alone."""

import pytest

from resilience.testing import Reply
from tests.testing.clients import MESSAGES


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    "model",
    [
        "openai/gpt-4o",
        "azure/prod-4o",
        "anthropic/claude-sonnet-4-6",
        "gemini/gemini-2.5-flash",
        "bedrock/converse/us.amazon.nova-pro-v1:0",
    ],
)
def test_completion(provider, model, stream):
    import litellm

    provider.always(model.rpartition("/")[2], Reply(text="one two three", input_tokens=7))
    if stream:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        reply = litellm.stream_chunk_builder(list(litellm.completion(model, MESSAGES, **options)))
    else:
        reply = litellm.completion(model, MESSAGES)
    assert reply.choices[0].message.content == "one two three"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 3)
    assert provider.count() == 1
