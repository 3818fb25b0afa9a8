"""What a subcommand works on, as the global options, the config file and the environment say."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import typer

from budgets import Budget, BudgetTracker
from resilience.config.checks import is_missing
from resilience.config.reader import read_config
from resilience.ops.output import note
from resilience.stack import Stack
from resilience.store.namespace import Namespace

# An operator may be much further from the store than the workers are.
_STORE_TIMEOUT = 3


@dataclass(kw_only=True, repr=False)
class Invocation:
    """An option wins over the config file, and the file over the environment, as in code."""

    store: str | None
    namespace: str | None
    config: Path | None
    history: str | None

    @property
    def has_config(self) -> bool:
        return bool(self.config or os.environ.get("RESILIENCE_CONFIG"))

    @cached_property
    def configured(self) -> Mapping[str, Any]:
        """The config file's arguments for `Stack`, its "layers" among them. Empty without one."""
        return read_config(self.config) if self.has_config else {}

    def option(self, name: str) -> Any:
        """The store, namespace or history as `Stack` takes it. None leaves it to its default."""
        given = getattr(self, name)
        return self.configured.get(name) if given is None else given

    @cached_property
    def stack(self) -> Stack:
        """A stack with no layers, so that it shows the workers' limits and publishes none."""
        return self.open()

    @property
    def reader(self) -> Stack:
        """The stack, for reading only: a mistyped path must not become a new, empty store."""
        return self._stand_in if self.store_is_missing else self.stack

    @property
    def budgets(self) -> BudgetTracker:
        """For reading the workers' budgets or, until they publish any, the config file's."""
        if self.declared("budget"):
            return self.reader.budgets
        budgets = [each for each in self.configured.get("layers", ()) if isinstance(each, Budget)]
        return BudgetTracker(self.reader._setup.steering, budgets)

    @property
    def target(self) -> Namespace:
        return self.stack._setup.namespace

    @property
    def place(self) -> str:
        return f"namespace {self.target.name!r} of {self.target.store.name}"

    @property
    def store_is_missing(self) -> bool:
        return is_missing(self.target)

    def declared(self, gate: str) -> list[dict[str, Any]]:
        return self.reader._setup.namespace.declared(gate)

    def found_none(self, what: str) -> None:
        """Say where it looked: most often, that is the mistake."""
        missing = ": that file does not exist" if self.store_is_missing else ""
        note(f"No {what} in {self.place}{missing}.")

    def close(self) -> None:
        for name in ("stack", "_stand_in"):
            if name in self.__dict__:
                getattr(self, name).close()

    @cached_property
    def _stand_in(self) -> Stack:
        return self.open(store="memory://")

    def open(self, **options: Any) -> Stack:
        """A new stack with no layers, and these options."""
        options |= {name: self.option(name) for name in {"store", "namespace"} - options.keys()}
        return Stack(**options, history=False, store_timeout=_STORE_TIMEOUT)


def invocation(ctx: typer.Context) -> Invocation:
    found: Invocation = ctx.obj
    return found
