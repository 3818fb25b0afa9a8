"""openai: OpenAI, Azure OpenAI and every compatible server."""

import re
from functools import cache, partial
from types import ModuleType
from typing import Any, Final

import wrapt

from resilience.clients.adapter import (
    UNNAMED,
    UNPRICED,
    Binding,
    ClientCall,
    OpaqueRoute,
    binding_of,
    is_seen,
    run,
)
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.openai_chat import CHAT, COMPLETIONS
from resilience.clients.formats.openai_responses import RESPONSES
from resilience.clients.stainless.adapter import StainlessAdapter
from resilience.core.format import Request
from resilience.core.importing import when_imported
from resilience.core.port import ASYNCIO, BLOCKING, Port

_SOCKETS: Final = (
    *("responses.responses", "beta.responses.responses", "live.live", "live.forks"),
    *("realtime.realtime", "beta.realtime.realtime", "realtime.translations.translations"),
)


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

    def wrap(self, client: Any, binding: Binding) -> Any:
        _see_sockets()
        return super().wrap(client, binding)

    def hook(self, module: ModuleType) -> None:
        _see_sockets()
        super().hook(module)


@cache
def _see_sockets() -> None:
    """WebSockets do not go through `request`, and we cannot price what is said on them."""
    for name in _SOCKETS:
        when_imported(f"openai.resources.{name}", _hook_sockets)


def _hook_sockets(module: ModuleType) -> None:
    for name, kind in list(vars(module).items()):
        if name.endswith("ConnectionManager"):
            is_async = hasattr(kind, "__aenter__")
            see = partial(_connect, ASYNCIO if is_async else BLOCKING, f"_{name}__client")
            for method in ("enter", "__aenter__" if is_async else "__enter__"):
                wrapt.wrap_function_wrapper(kind, method, see)


def _connect(port: Port, field: str, connect: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    client = getattr(manager, field)
    if not is_seen(binding := binding_of(client)):
        return connect(*args, **kwargs)
    route = OpaqueRoute(UNPRICED, str(client.base_url), client.api_key or "", 0)
    call = ClientCall(route, UNNAMED, {}, port)
    call.send = connect
    return run(call, binding)


OPENAI: Final = OpenAIAdapter()
