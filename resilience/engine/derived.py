"""`stack.with_layers`: other layers over the same store, prices, limits and observers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from budgets.gate import Gate
from budgets.options import OptionError
from resilience.engine.setup import Settings, Setup
from resilience.gates.breaker import Breaker


class DerivedSetup(Setup):
    """Has layers of its own. All else is its base's, as that is now."""

    def __init__(self, parent: Setup, layers: Sequence[Any]) -> None:
        self.base = parent.base
        for layer in filter(_is_a_limit, layers):
            if layer not in self.base.gates:
                raise OptionError(
                    f"with_layers keeps the stack's own budgets and rate limits, and cannot add a "
                    f"{type(layer).__name__}. List it in the stack, with only={{...}} if need be."
                )
        self._own = [layer for layer in layers if not _is_a_limit(layer)]
        self.pipelines = {}
        self.build(self.base.settings)
        self.base.derived.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def build(self, settings: Settings) -> None:
        limits = filter(_is_a_limit, settings.layers)
        self.take_layers(replace(settings, layers=(*self._own, *limits)))
        self.bind_layers()

    def close(self) -> None:
        self.base.close()


def distinct(setups: Sequence[Setup]) -> tuple[Setup, ...]:
    """Each stack once. The innermost that is derived from it stands in for it."""
    chosen: dict[Setup, Setup] = {}
    for setup in setups:
        if setup.base is not setup or setup not in chosen:
            chosen[setup.base] = setup
    return tuple(chosen.values())


def _is_a_limit(layer: object) -> bool:
    return isinstance(layer, Gate) and not isinstance(layer, Breaker)
