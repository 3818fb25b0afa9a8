"""The wire protocols that the fake provider speaks, and the paths that select them."""

import re
from urllib.parse import unquote

from resilience.testing.protocols.anthropic import BedrockMessages, Messages, TokenCount
from resilience.testing.protocols.base import Protocol
from resilience.testing.protocols.bedrock import Converse
from resilience.testing.protocols.gemini import GenerateContent
from resilience.testing.protocols.openai import Chat, Completions, Embeddings, Models
from resilience.testing.protocols.responses import Responses
from resilience.testing.request import Request

_AZURE = r"(?:/deployments/(?P<model>[^/]+))?"
_ROUTES: list[tuple[re.Pattern[str], Protocol]] = [
    (re.compile(f"{pattern}$"), protocol)
    for pattern, protocol in [
        (rf"{_AZURE}/chat/completions", Chat()),
        (r"/messages", Messages()),
        (r"/responses", Responses()),
        (rf"{_AZURE}/completions", Completions()),
        (rf"{_AZURE}/embeddings", Embeddings()),
        (r"/models/(?P<model>[^/]+):(?:g|(?P<stream>streamG))enerateContent", GenerateContent()),
        (r"/models/(?P<model>[^/]+):(?:r|(?P<stream>streamR))awPredict", Messages()),
        (r"/model/(?P<model>.+)/converse(?P<stream>-stream)?", Converse()),
        (r"/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?", BedrockMessages()),
        (r"/messages/count_tokens", TokenCount()),
        (r"/models", Models()),
    ]
]


def route(request: Request) -> Protocol | None:
    """Pick the request's protocol, and note on it the model and whether it asks for a stream."""
    body = request.body if isinstance(request.body, dict) else {}
    path = unquote(request.path)
    protocol: Protocol | None = None
    named: dict[str, str | None] = {}
    for pattern, candidate in _ROUTES:
        if (match := pattern.search(path)) and (body or not candidate.runs_model):
            protocol, named = candidate, match.groupdict()
            break
    model = named.get("model") or body.get("model")
    request.model = model if isinstance(model, str) else None
    request.stream = bool(named.get("stream") or body.get("stream"))
    return protocol
