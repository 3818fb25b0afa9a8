"""litellm: `stack.completion` and its kin, and litellm's own functions inside a decorated one."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final

import wrapt

from resilience.clients.adapter import Adapter
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.openai_chat import CHAT
from resilience.clients.litellm_access import route_for, split_access
from resilience.clients.litellm_loader import ready
from resilience.clients.litellm_route import FUNCTIONS, LitellmCall, LitellmRoute
from resilience.clients.network import keep_deadlines
from resilience.clients.openai import OPENAI
from resilience.core.format import Format
from resilience.core.port import ASYNCIO, BLOCKING, Port, drive
from resilience.engine.entry import enter, watching

if TYPE_CHECKING:
    from resilience.engine.setup import Setup

# With these, litellm makes further calls by itself.
_OWN_FALLBACKS: Final = ("fallbacks", "model_list", "context_window_fallback_dict")
_NOT_A_CALL: Final = ("acompletion", "aembedding", "aimg_generation", "aresponses", "fallbacks")


async def completion(
    setups: "tuple[Setup, ...]", port: Port, model: str, messages: Any, kwargs: Mapping[str, Any]
) -> Any:
    return await _request(setups, port, CHAT, {**kwargs, "model": model, "messages": messages})


async def embedding(
    setups: "tuple[Setup, ...]", port: Port, model: str, input: Any, kwargs: Mapping[str, Any]
) -> Any:
    return await _request(setups, port, EMBEDDINGS, {**kwargs, "model": model, "input": input})


async def _request(
    setups: "tuple[Setup, ...]", port: Port, wire: Format, arguments: Mapping[str, Any]
) -> Any:
    request, access = split_access(arguments)
    model = request.get("model")
    if not model or not isinstance(model, str):
        raise TypeError(f'model must be a name, such as "openai/gpt-4o", not {model!r}.')
    for name in _OWN_FALLBACKS:
        if request.get(name):
            raise ValueError(
                f"With {name}=, litellm would send requests that no budget has admitted. "
                "Name those models in the stack's Fallback(...) instead."
            )
    litellm = await ready(port)
    keep_deadlines()
    OPENAI.install()  # the only way to turn off the retries of litellm's embeddings
    settings = (request.pop("num_retries", None), request.pop("max_retries", None))
    retries = next((each for each in settings if each is not None), litellm.num_retries)
    request.pop("retry_policy", None)
    extra = request.pop("extra_body", None) or {}
    route = route_for(LitellmRoute, wire, model, access, retries, fallback=False)
    stream = bool(request.get("stream")) and route.priced
    call = LitellmCall(route, model, {**request, **extra}, port, stream)
    call.access, call.extra = access, frozenset(extra)
    return await enter(call, setups, {})


class LitellmAdapter(Adapter):
    module = "litellm"

    def hook(self, module: ModuleType) -> None:
        hooks = {}
        for wire, name in FUNCTIONS.items():
            for prefix, port in (("", BLOCKING), ("a", ASYNCIO)):
                function = getattr(module, prefix + name)
                names = tuple(inspect.signature(function).parameters)
                if names[0] == "args":  # It hands them to its sync form.
                    names = tuple(inspect.signature(getattr(module, name)).parameters)
                see = partial(_see, port, wire, names)
                hooks[id(function)] = wrapt.FunctionWrapper(function, see)
        _rebind(hooks)


def _rebind(hooks: Mapping[int, Any]) -> None:
    """Put the hooks wherever `from litellm import completion` has put the functions already."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not name.startswith("litellm."):
            names = vars(module)
            names.update({k: hooks[id(v)] for k, v in list(names.items()) if id(v) in hooks})


def _is_a_call(kwargs: Mapping[str, Any]) -> bool:
    """False inside litellm's own async functions, and where it will call itself for each model."""
    return watching() and not any(map(kwargs.get, _NOT_A_CALL))


def _see(
    port: Port, wire: Format, names: Any, function: Any, _: None, args: Any, kwargs: Any
) -> Any:
    arguments = dict(zip(names, args, strict=False), **kwargs)
    # With no model named, litellm asks OpenAI, whose own SDK we see.
    if not (_is_a_call(kwargs) and arguments.get("model")):
        return function(*args, **kwargs)
    request = _request((), port, wire, arguments)
    return request if port.is_async else drive(request)


LITELLM: Final = LitellmAdapter()
