"""OpenAI's embeddings API, as litellm and compatible servers speak it too."""

from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.openai_usage import stated_cost
from resilience.clients.formats.sizing import Size
from resilience.clients.formats.values import believable, count, fields, text
from resilience.core.format import Demand, Format, Reading, Request

_FRAMING: Final = 4
"""The start and end tokens that some models put around each input."""


class Embeddings(Format):
    name = "openai-embeddings"
    embedding = True

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        size.fixed = size.most.cache_write_tokens = 0
        inputs = size.prompts(request.get("input"))
        size.fixed += _FRAMING * inputs
        return size.demand(0)

    def read(self, reply: Any) -> Reading:
        body = fields(reply)
        return Reading(
            embedding_usage(body.get("usage")),
            text(body.get("model")),
            request_id=text(body.get("_request_id") or body.get("id")),
        )


def embedding_usage(reported: Any) -> Usage | None:
    used = fields(reported)
    try:
        tokens = count(used.get("prompt_tokens") or used.get("total_tokens"))
    except ValueError:
        return None
    return believable(Usage(tokens, cost=stated_cost(reported, used)))


EMBEDDINGS: Final = Embeddings()
