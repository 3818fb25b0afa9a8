"""What a store is: something that runs a Lua script atomically."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from time import monotonic
from typing import Any, NamedTuple

from resilience.core.clock import Clock
from resilience.core.errors import StoreUnavailableError
from resilience.core.port import Port

log = logging.getLogger("resilience")

FORMAT_VERSION = 1

Argument = str | bytes | int

_REAL_TIME = Clock()


class Script(NamedTuple):
    source: str
    sha: str


def lua(package: str, name: str) -> str:
    return files(package).joinpath(f"{name}.lua").read_text()


@cache
def script(*parts: str) -> Script:
    """Join pieces of Lua, after the prelude, into one script."""
    source = "\n".join((lua("resilience.store", "prelude"), *parts))
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


class Store:
    name: str
    """Where it is, with no secret. Two stores with one name hold the same data."""
    timeout = 0.25
    is_remote = False
    """Hosts share it, and it can come back empty or stale while its workers run."""
    _last_script_error = ""

    async def run(self, port: Port, script: Script, key: str, args: Sequence[Argument]) -> Any:
        """The script's reply, or `StoreUnavailableError`, though it may yet have run."""
        raise NotImplementedError

    @property
    def is_inside(self) -> bool:
        """Whether a finalizer or signal handler has interrupted this thread in a script."""
        return False

    def follow(self) -> None:
        """Keep up with where the data lives. Called now and then, in the background."""

    def close(self) -> None:
        """Release connections. A later `run` opens them again."""

    def script_failed(self, reason: str) -> StoreUnavailableError:
        """Calls carry on as in an outage, but this one will not end by itself, so it is logged."""
        message = (
            f"A script failed in the store at {self.name}. Another program has written to its "
            f"keys, the server lacks a command, or llm-resilience has a bug: {reason}"
        )
        if message != self._last_script_error:
            self._last_script_error = message
            log.error("%s", message)
        return StoreUnavailableError(message)

    def __repr__(self) -> str:
        return f"<store {self.name}>"


class Patience:
    """Time to wait for a store, in short pauses.

    A pause that overruns does so because this process is busy, which is not the store's fault.
    """

    def __init__(self, seconds: float) -> None:
        self.left = seconds
        self._pause = 0.0002

    async def pause(self, port: Port) -> bool:
        """False, at once, if the time is up."""
        if self.left <= 0:
            return False
        began = monotonic()
        await port.sleep(_REAL_TIME, self._pause)
        self.left -= min(monotonic() - began, self._pause + 0.002)
        self._pause = min(self._pause * 1.5, 0.003)
        return True
