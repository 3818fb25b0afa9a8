"""Imports litellm, which takes seconds, without the side effects of a plain import."""

import asyncio
import importlib
import os
import sys
import threading
from typing import Any, Final

from resilience.core.port import Port

# Without these, litellm fetches its tables from the network.
_OFFLINE: Final = ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS")


def loaded() -> Any:
    """litellm, or None if using it now would mean waiting for its import."""
    module = sys.modules.get("litellm")
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


def load() -> Any:
    if "litellm" in sys.modules:
        return importlib.import_module("litellm")  # waits, if another thread is importing it
    for name in _OFFLINE:
        os.environ.setdefault(name, "True")
    mode_was_set = "LITELLM_MODE" in os.environ
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # in any other, it loads a .env file
    try:
        module: Any = importlib.import_module("litellm")
    finally:
        if not mode_was_set:
            os.environ.pop("LITELLM_MODE", None)
    module.suppress_debug_info = True  # or it prints advice on each error
    return module


async def ready(port: Port) -> Any:
    if litellm := loaded():
        return litellm
    _before_threads()
    return await port.offload(load)


def _before_threads() -> None:
    """openai uses httpx if it is in `sys.modules`, even while another thread is importing it."""
    importlib.import_module("httpx")


def preload() -> None:
    """Import litellm now, on another thread if this one runs an event loop."""
    if "litellm" in sys.modules:
        return
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        load()
    else:
        _before_threads()
        threading.Thread(target=load, name="resilience-litellm").start()
