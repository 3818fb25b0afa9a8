"""What a subcommand works on, as the global options, the config file and the environment say."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from resilience.stack import Stack


@dataclass(kw_only=True, repr=False)
class Invocation:
    """An option wins over the config file, and the file over the environment, as in code."""

    store: str | None
    namespace: str | None
    config: Path | None
    history: str | None

    @cached_property
    def configured(self) -> dict[str, Any]:
        """The config file's arguments for `Stack`, its "layers" among them. Empty without one."""
        if not (self.config or os.environ.get("RESILIENCE_CONFIG")):
            return {}
        from resilience.config import read_config

        return read_config(self.config)

    def option(self, name: str) -> Any:
        """ "store", "namespace" or "history" as `Stack` takes it. None leaves it to its default."""
        given = getattr(self, name)
        return self.configured.get(name) if given is None else given

    @cached_property
    def stack(self) -> "Stack":
        """A stack with no layers, so that it shows the workers' limits and publishes none."""
        from resilience.stack import Stack

        return Stack(store=self.option("store"), namespace=self.option("namespace"), history=False)

    def close(self) -> None:
        if "stack" in self.__dict__:
            self.stack.close()


def invocation(ctx: typer.Context) -> Invocation:
    found: Invocation = ctx.obj
    return found
