"""Delivers what every stack still holds when its process is about to end."""

import weakref
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from resilience.core.importing import when_imported
from resilience.core.port import ASYNCIO
from resilience.core.process import at_exit
from resilience.core.stream import abandon_open_streams

if TYPE_CHECKING:
    from resilience.engine.setup import Setup

setups: "weakref.WeakSet[Setup]" = weakref.WeakSet()


def flush_at_exit(setup: "Setup") -> None:
    setups.add(setup)
    _hook_uvicorn()


def _flush_all() -> None:
    for setup in list(setups):
        setup.flush()


@at_exit
def _finish_up() -> None:
    abandon_open_streams()
    _flush_all()


@cache
def _hook_uvicorn() -> None:
    """After its shutdown uvicorn raises SIGTERM again, which skips all exit handlers."""

    def hook(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module, "Server.shutdown", _shut_down)

    when_imported("uvicorn.server", hook)


async def _shut_down(shutdown: Any, _: Any, args: Any, kwargs: Any) -> None:
    try:
        await shutdown(*args, **kwargs)
    finally:
        await ASYNCIO.offload(_flush_all)
