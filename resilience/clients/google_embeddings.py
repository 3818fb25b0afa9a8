"""Google's embedding requests, in the shapes of the Gemini API and of Vertex AI."""

from typing import Any, Final

from resilience.clients.formats.embeddings import embedding_usage
from resilience.clients.formats.sizing import Size
from resilience.clients.formats.values import fields, items
from resilience.core.format import Demand, Format, Reading, Request


class GeminiEmbeddings(Format):
    name = "gemini-embeddings"
    embedding = True

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        size = Size(model)
        inputs = items(request.get("requests") or request.get("instances")) or [request]
        size.content([fields(each).get("content") for each in inputs])
        return size.demand(0)

    def read(self, reply: Any) -> Reading:
        body = fields(reply)
        embeddings = (fields(each).get("embeddings") for each in items(body.get("predictions")))
        counts = [fields(fields(each).get("statistics")).get("token_count") for each in embeddings]
        counts = counts or [fields(body.get("usageMetadata")).get("promptTokenCount")]
        if not all(isinstance(count, int | float) for count in counts):
            return Reading()
        return Reading(embedding_usage({"prompt_tokens": sum(counts)}))


GEMINI_EMBEDDINGS: Final = GeminiEmbeddings()
