"""The client libraries that we know, and the two ways to put a stack around them."""

from collections.abc import Iterable, Mapping
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from resilience.clients.adapter import Adapter, Binding, binding_of
from resilience.clients.anthropic import ANTHROPIC
from resilience.clients.bedrock import BEDROCK
from resilience.clients.google import GOOGLE
from resilience.clients.litellm import LITELLM
from resilience.clients.network import keep_deadlines
from resilience.clients.openai import OPENAI
from resilience.core.route import Target

if TYPE_CHECKING:
    from resilience.engine.setup import Setup

_adapters: list[Adapter] = [OPENAI, ANTHROPIC, GOOGLE, BEDROCK, LITELLM]
_prepared: set[tuple[str, type, frozenset[str]]] = set()


def wrap(client: Any, setups: "tuple[Setup, ...]", labels: Mapping[str, str]) -> Any:
    """A copy of the client whose requests go through the stacks."""
    adapter = next((each for each in _adapters if each.accepts(client)), None)
    if adapter is None:
        raise TypeError(_cannot_wrap(client))
    keep_deadlines()
    for setup in setups:
        for target in setup.targets:
            adapter.prepare(target, client)
    return adapter.wrap(client, Binding(setups, labels).around(binding_of(client)))


def install_hooks(targets: Iterable[Target]) -> None:
    """From now on, see the requests that known libraries make in decorated functions and runs."""
    keep_deadlines()
    for adapter in _adapters:
        adapter.install()
    for target in targets:
        kind = (target.model, type(target.client), frozenset(target.params or ()))
        if kind not in _prepared:
            _prepared.add(kind)
            for adapter in _adapters:
                wrapt.register_post_import_hook(partial(_prepare, adapter, target), adapter.module)


def add_adapter(adapter: Adapter) -> None:
    _adapters.insert(0, adapter)


def _prepare(adapter: Adapter, target: Target, module: ModuleType) -> None:
    adapter.prepare(target)


def _cannot_wrap(client: object) -> str:
    if isinstance(client, type | ModuleType):
        what = f"{client.__name__} itself. Give it a client, as in stack.wrap(OpenAI())"
    else:
        what = (
            f"a {type(client).__module__}.{type(client).__qualname__}. It takes the clients of "
            "openai, anthropic and google-genai, and boto3's bedrock-runtime client"
        )
    return (
        f"stack.wrap cannot wrap {what}. For a framework or litellm, put @stack on the function "
        "that calls it. To add another client, use resilience.register_client."
    )
