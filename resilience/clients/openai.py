"""openai: OpenAI, Azure OpenAI and every compatible server."""

import re
from typing import Final

from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.openai_chat import CHAT, COMPLETIONS
from resilience.clients.formats.openai_responses import RESPONSES
from resilience.clients.stainless.adapter import StainlessAdapter
from resilience.core.format import Request


class _Compaction(type(RESPONSES)):  # type: ignore[misc]
    """Billed as a response is, but it takes no cap."""

    name = "openai-compaction"

    def with_cap(self, request: Request, cap: int, provider: str) -> None:
        return None


COMPACTION: Final = _Compaction()


class OpenAIAdapter(StainlessAdapter):
    module = "openai"
    formats = {
        "/chat/completions": CHAT,
        "/completions": COMPLETIONS,
        "/embeddings": EMBEDDINGS,
        "/responses": RESPONSES,
        "/responses/compact": COMPACTION,
    }
    unpriced = re.compile(
        r"/(images/\w+|audio/(speech|transcriptions|translations)|batches|decisions"
        r"|videos(/edits|/extensions|/[^/]+/remix)?|fine_tuning/(jobs|alpha/graders/run)"
        r"|(threads|evals)(/[^/]+)?/runs(/[^/]+/submit_tool_outputs)?"
        r"|agents/(sessions(/[^/]+/events)?|automations/[^/]+/invocations)"
        r"|(realtime/calls|live/sessions)(/[^/]+/(accept|fork))?)"
    )
    clouds = {"AzureOpenAI": "azure", "BedrockOpenAI": "bedrock"}


OPENAI: Final = OpenAIAdapter()
