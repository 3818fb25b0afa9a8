"""What a store is: something that runs a Lua script atomically."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from resilience.core.port import Port

FORMAT_VERSION = 1

Argument = str | bytes | int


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

    async def run(self, port: Port, script: Script, key: str, args: Sequence[Argument]) -> Any:
        """The script's reply, or `StoreUnavailableError`, though it may yet have run."""
        raise NotImplementedError

    def close(self) -> None:
        """Release connections. A later `run` opens them again."""

    def __repr__(self) -> str:
        return f"<store {self.name}>"
