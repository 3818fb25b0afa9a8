"""`isolate`: tests the stack that an app built at import, with nothing real behind it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from budgets.budget import Budget
from budgets.labels import as_labels, scope_text
from budgets.ledger import LEDGER_LUA, Unit, to_units
from budgets.money import Amount, usd
from budgets.names import prefix_of
from resilience.core.records import CallRecord
from resilience.engine.setup import Setup
from resilience.history.options import resolve
from resilience.stack import Stack
from resilience.store.base import lua
from resilience.telemetry.alerts import Alert, Callback
from resilience.testing.clock import TestClock
from resilience.testing.provider import FakeProvider
from resilience.testing.redirect import redirected

_SEED = LEDGER_LUA + lua("resilience.testing", "seed")
_FILTERS = ("events", "cost_above", "duration_above")


class Isolated:
    """What a test holds while its stacks are isolated."""

    def __init__(
        self, stacks: Sequence[Stack], provider: FakeProvider, clock: TestClock, folder: Path
    ) -> None:
        self.provider = provider
        self.clock = clock
        self.store = f"sqlite:///{folder / 'store.db'}"
        self.history = f"sqlite:///{folder / 'history.db'}"
        self._stacks = stacks
        self._alerts: list[Alert] = []
        self._calls: list[CallRecord] = []

    @property
    def alerts(self) -> list[Alert]:
        """Those that the stacks' destinations would have got; all, for a stack that has none."""
        self._flush()
        return list({alert.id: alert for alert in self._alerts}.values())

    @property
    def calls(self) -> list[CallRecord]:
        """The records that the stacks' sinks would have got."""
        self._flush()
        return list({record.id: record for record in self._calls}.values())

    def spend(self, amount: Amount, /, *, unit: Unit = "usd", **labels: object) -> None:
        """Add to every budget of this unit that a call with these labels would count in."""
        count, given = to_units(unit, usd(amount, "amount")), as_labels(labels)
        ledgers = {}
        for stack in self._stacks:
            namespace = stack._setup.namespace
            for gate in stack._setup.gates:
                budget = gate.variant(given) if isinstance(gate, Budget) else None
                if budget and budget.unit == unit and given.keys() >= {*budget.labels}:
                    scope = scope_text({name: given[name] for name in budget.labels})
                    for ledger in budget.ledgers():
                        family, start, end = ledger.family(self.clock.time())
                        ledgers[namespace.name, family, scope] = namespace, start, end
        if not ledgers:
            raise ValueError(f"No {unit} budget counts a call with the labels {given}.")
        for (_, family, scope), (namespace, start, end) in ledgers.items():
            namespace.execute(
                _SEED, family, scope, count, int(start), 0 if end == inf else int(end)
            )

    def _flush(self) -> None:
        for stack in self._stacks:
            stack.flush()

    @contextmanager
    def _rebuilt(self, setup: Setup) -> Iterator[None]:
        setup.close()
        real, settings = vars(setup).copy(), setup.settings
        filters = [
            {name: getattr(each, name) for name in _FILTERS if hasattr(each, name)}
            for each in settings.alerts or [None]
        ]
        history = resolve(settings.history)
        try:
            setup.build(
                replace(
                    settings,
                    store=self.store,
                    namespace=setup.namespace.name,
                    history=history[1].changed(url=self.history) if history else False,
                    clock=self.clock,
                    sinks=[self._calls.append],
                    alerts=[
                        Callback(self._alerts.append, name=repr(each), **each) for each in filters
                    ],
                )
            )
            yield
        finally:
            setup.close()
            # Put back, not built again: a store in memory keeps what it had.
            vars(setup).update(real)
            setup.bind_layers()
            for derived in list(setup.derived):
                derived.build(settings)


@contextmanager
def isolate(
    stack: Stack,
    /,
    *more: Stack,
    provider: FakeProvider | None = None,
    clock: TestClock | None = None,
) -> Iterator[Isolated]:
    """For the `with` block, the stacks and all that they have wrapped use nothing real.

    They share an empty store and history, a test clock and a fake provider. Alerts and records
    are captured, not sent.
    """
    stacks = (stack, *more)
    if not all(isinstance(each, Stack) for each in stacks):
        raise TypeError("isolate takes the Stack itself, not a client or function that it wraps.")
    with ExitStack() as undo:
        provider = provider or undo.enter_context(FakeProvider())
        folder = Path(undo.enter_context(TemporaryDirectory(prefix="resilience-")))
        isolated = Isolated(stacks, provider, clock or TestClock(), folder)
        undo.enter_context(patch.dict(os.environ, _environment(isolated, stacks)))
        undo.enter_context(redirected(provider.url))
        for setup in {each._setup.base: None for each in stacks}:
            undo.enter_context(isolated._rebuilt(setup))
        yield isolated


def _environment(isolated: Isolated, stacks: Sequence[Stack]) -> dict[str, Any]:
    """Dummy keys. Addresses stay real, so that a call is priced by who would really serve it."""
    given = isolated.provider.environ()
    keys = {name: value for name, value in given.items() if "_KEY" in name}
    sellers = {prefix_of(target.model) for stack in stacks for target in stack._setup.targets}
    keys |= {f"{seller.upper()}_API_KEY": given["OPENAI_API_KEY"] for seller in sellers if seller}
    needed = ("AWS_REGION", "AWS_DEFAULT_REGION", "AZURE_API_BASE")
    bypass = ",".join(
        filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"))
    )
    return {
        **keys,
        **{name: given[name] for name in needed if name not in os.environ},
        "no_proxy": bypass,
        "RESILIENCE_STORE": isolated.store,
        "RESILIENCE_HISTORY": isolated.history,
    }
