"""anthropic: Anthropic's own API, and Claude on Bedrock, Vertex AI and Foundry."""

import re
import sys
from typing import Any, Final

from resilience.clients.formats.anthropic_messages import MESSAGES
from resilience.clients.stainless.adapter import StainlessAdapter
from resilience.core.port import Port


class AnthropicAdapter(StainlessAdapter):
    module = "anthropic"
    formats = {"/v1/messages": MESSAGES, "/v1/messages?beta=true": MESSAGES}
    unpriced = re.compile(
        r"/v1/(complete|messages/batches|dreams|sessions/[^/]+/events|deployments/[^/]+/run)"
    )
    clouds = {
        "AnthropicBedrock": "bedrock",
        "AnthropicVertex": "vertex_ai",
        "AnthropicFoundry": "azure_ai",
    }

    async def plain(self, body: dict[str, Any], port: Port) -> Any:
        # The SDK passes its arguments on as they came: with placeholders, generators and files.
        sdk = sys.modules["anthropic._base_client"]
        if not hasattr(sdk, "prepare_request_data"):  # earlier releases have done it by now
            return body
        if port.is_async:
            return await sdk.async_prepare_request_data(body, location="body")
        return sdk.prepare_request_data(body, location="body")


ANTHROPIC: Final = AnthropicAdapter()
