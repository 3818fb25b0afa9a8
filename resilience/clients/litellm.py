"""litellm: `stack.completion` and its kin, and litellm's own functions inside a decorated one."""

import importlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from contextvars import copy_context
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final

import wrapt

from budgets.prices import provider_of
from resilience.clients.adapter import UNNAMED, UNPRICED, Adapter, Binding, binding_of, repeatable
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.openai_chat import CHAT, COMPLETIONS
from resilience.clients.formats.openai_responses import RESPONSES
from resilience.clients.litellm_access import provider_named, route_for, split_access
from resilience.clients.litellm_loader import ready
from resilience.clients.litellm_native import RAW_GEMINI, RAW_MESSAGES, NativeRoute
from resilience.clients.litellm_route import LitellmCall, LitellmRoute, function_for, sent_to
from resilience.clients.network import keep_deadlines
from resilience.clients.openai import COMPACTION, OPENAI
from resilience.core.format import Format
from resilience.core.importing import when_imported
from resilience.core.port import ASYNCIO, BLOCKING, Port, drive
from resilience.engine.entry import enter, watching

if TYPE_CHECKING:
    from resilience.engine.setup import Setup

# With these, litellm makes further calls by itself.
_OWN_FALLBACKS: Final = ("fallbacks", "model_list", "context_window_fallback_dict")
_OCR_PARAMETERS: Final = (
    *("model", "document", "api_key", "api_base", "timeout", "custom_llm_provider"),
    "extra_headers",
)
_CONTEXT: Final = "_resilience_context"
"""An argument that carries the caller's context to the threads of a batch."""
_NOT_A_CALL: Final = (
    *("acompletion", "aembedding", "aimg_generation", "aresponses", "is_async"),
    *("fallbacks", _CONTEXT),
)


def _unpriced(*names: str) -> dict[str, Format | None]:
    return dict.fromkeys(names, UNPRICED)


_FUNCTIONS: Final[Mapping[str, Mapping[str, Format | None]]] = {
    "litellm": {
        "completion": CHAT,
        "embedding": EMBEDDINGS,
        "responses": RESPONSES,
        "compact_responses": COMPACTION,
        "text_completion": COMPLETIONS,
        **dict.fromkeys(("batch_completion", "batch_completion_models")),
        "batch_completion_models_all_responses": None,
        **_unpriced("rerank", "ocr", "search", "speech", "transcription", "llm_passthrough_route"),
        **_unpriced("decisions", "extraction", "systemone", "create_batch", "create_run"),
        **_unpriced("image_generation", "image_edit", "image_variation"),
        **_unpriced("video_generation", "video_remix", "video_edit", "video_extension"),
        **_unpriced("acreate_sandbox", "arun_code", "acode_interpreter_tool"),
    },
    # Helpers such as `completion_with_retries` call these, which lie behind the public ones.
    "litellm.main": {"completion": CHAT, "embedding": EMBEDDINGS},
    "litellm.responses.main": {"responses": RESPONSES},
    "litellm.messages.dispatch": {
        "anthropic_messages": RAW_MESSAGES,
        "anthropic_messages_handler": RAW_MESSAGES,
    },
    "litellm.google_genai": {"generate_content": RAW_GEMINI, "generate_content_stream": RAW_GEMINI},
    "litellm.fine_tuning.main": _unpriced("create_fine_tuning_job"),
    "litellm.interactions": _unpriced("create"),
    "litellm.realtime_api.main": _unpriced("arealtime_calls", "arealtime_translation_calls"),
}
"""What costs money, by module, each with its async form. With no format, it runs `completion` on
threads. litellm's other functions call these, or openai."""


async def completion(
    setups: "tuple[Setup, ...]", port: Port, model: str, messages: Any, kwargs: Mapping[str, Any]
) -> Any:
    arguments = {**kwargs, "model": model, "messages": messages}
    return await _request(setups, port, CHAT, "completion", arguments)


async def embedding(
    setups: "tuple[Setup, ...]", port: Port, model: str, input: Any, kwargs: Mapping[str, Any]
) -> Any:
    arguments = {**kwargs, "model": model, "input": input}
    return await _request(setups, port, EMBEDDINGS, "embedding", arguments)


async def _request(
    setups: "tuple[Setup, ...]", port: Port, wire: Format, send: Any, arguments: Mapping[str, Any]
) -> Any:
    """`send` is one of litellm's functions, or the name of its blocking form."""
    request, access = split_access(arguments)
    model, served = request.get("model"), access
    if wire is UNPRICED:
        model, request = model or UNNAMED, repeatable(request)
        served = {"custom_llm_provider": _unpriced_provider(model, request), **access}
    if not model or not isinstance(model, str):
        raise TypeError(f'model must be a name, such as "openai/gpt-4o", not {model!r}.')
    for name in _OWN_FALLBACKS:
        if request.get(name):
            raise ValueError(
                f"With {name}=, litellm would send requests that no budget has admitted. "
                "Name those models in the stack's Fallback(...) instead."
            )
    litellm = await ready(port)
    model = litellm.model_alias_map.get(model, model) if wire is CHAT else model
    keep_deadlines()
    OPENAI.install()  # the only way to turn off the retries of litellm's embeddings
    settings = (request.pop("num_retries", None), request.pop("max_retries", None))
    retries = next((each for each in settings if each is not None), litellm.num_retries)
    request.pop("retry_policy", None)
    extra = request.pop("extra_body", None) or {}
    if isinstance(send, str):
        send = function_for(litellm, send, port)
    kind, stream = LitellmRoute, bool(request.get("stream"))
    if wire is RAW_MESSAGES or wire is RAW_GEMINI:
        kind, stream = NativeRoute, stream or send.__name__.endswith("_stream")
    route = route_for(kind, wire, model, served, retries, fallback=False)
    call = LitellmCall(route, model, {**request, **extra}, port, stream and route.priced)
    call.send, call.access, call.extra = send, access, frozenset(extra)
    if route.deployment or "deployment_id" in access:
        call = sent_to(call, model)
    labels: Mapping[str, str] = {}
    if "client" in access:  # A wrapped one takes its request for admitted, so its stacks join here.
        setups, labels = Binding(setups).around(binding_of(access["client"]))
    try:
        return await enter(call, setups, labels)
    except Exception as error:
        if hasattr(error, "num_retries"):  # A Router reads this, and must not multiply our retries.
            error.num_retries = 0 if len(call.record.attempts) > 1 else None
        raise


def _unpriced_provider(model: str, request: Mapping[str, Any]) -> str:
    """litellm cannot tell from such a model's name, and some of these requests have none."""
    named = request.get("search_provider") or request.get("provider")
    return str(
        named or (model.partition("/")[0] if "/" in model else provider_of(model)) or "openai"
    )


class LitellmAdapter(Adapter):
    module = "litellm"

    def hook(self, module: ModuleType) -> None:
        # Most are loaded by now, and each rebinding looks through every module.
        present = [name for name in _FUNCTIONS if name in sys.modules]
        _hook(present)
        for name in _FUNCTIONS.keys() - present:
            when_imported(name, partial(_hook, [name]))


def _hook(modules: Iterable[str], _: object = None) -> None:
    hooks = {}
    for module in modules:
        defined = vars(importlib.import_module(module))
        for name, wire in _FUNCTIONS[module].items():
            forms = [defined[each] for each in (name, f"a{name}") if each in defined]
            for function in forms:
                port = ASYNCIO if inspect.iscoroutinefunction(function) else BLOCKING
                names = _parameters(function, forms[0])
                see = partial(_see, port, wire, names) if wire else _see_batch
                hooks[id(function)] = wrapt.FunctionWrapper(function, see)
    _rebind(hooks)


def _parameters(*forms: Any) -> tuple[str, ...]:
    """A function that takes `*args` hands them to its blocking form. Only `ocr` never tells."""
    named = (tuple(inspect.signature(each).parameters) for each in forms)
    return next((names for names in named if names[0] != "args"), _OCR_PARAMETERS)


def _rebind(hooks: Mapping[int, Any]) -> None:
    """Put the hooks wherever `from litellm import completion` has put the functions already."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = vars(module)
            names.update({k: hooks[id(v)] for k, v in list(names.items()) if id(v) in hooks})


def _is_a_call(wire: Format, arguments: Mapping[str, Any]) -> bool:
    """False inside litellm's own async functions, and where it will call itself for each model."""
    if not watching() or any(map(arguments.get, _NOT_A_CALL)):
        return False
    if not (model := arguments.get("model")):
        return wire is UNPRICED  # For the others, litellm raises an error of its own.
    if wire is CHAT and sys.modules["litellm"].model_fallbacks:
        from litellm.litellm_core_utils.fallback_utils import uses_fallbacks

        return not uses_fallbacks(arguments)
    # It asks other providers through `completion`, whose usage it then passes on only in part.
    return wire is not RAW_GEMINI or provider_named(model, arguments) in ("gemini", "vertex_ai")


def _see(
    port: Port, wire: Format, names: Any, function: Any, _: None, args: Any, kwargs: Any
) -> Any:
    arguments = dict(zip(names, args, strict=False), **kwargs)
    if _is_a_call(wire, arguments):
        request = _request((), port, wire, function, arguments)
        return request if port.is_async else drive(request)
    if (context := kwargs.pop(_CONTEXT, None)) is not None:
        return context.copy().run(_see, port, wire, names, function, None, args, kwargs)
    return function(*args, **kwargs)


def _see_batch(function: Any, _: None, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs, **({_CONTEXT: copy_context()} if watching() else {}))


LITELLM: Final = LitellmAdapter()
