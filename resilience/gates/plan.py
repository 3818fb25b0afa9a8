"""Turns a stack's gates into the text that the store's script checks for one attempt."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from inspect import isawaitable
from time import monotonic
from typing import Any

from budgets.budget import Budget
from budgets.gate import Gate, Line
from budgets.labels import NO_SCOPE, escape
from budgets.ledger import LEDGER_LUA, to_units
from budgets.prices import bare_name
from resilience.core.call import Call
from resilience.core.errors import DeadlineExceededError, MissingLabelError
from resilience.core.watch import Watch
from resilience.gates.breaker import Breaker
from resilience.store.base import lua, script

BREAKER_LUA = lua("resilience.gates", "pause") + lua("resilience.gates", "breaker")
ADMISSION = script(
    BREAKER_LUA,
    lua("resilience.gates", "rate_limit"),
    LEDGER_LUA,
    lua("resilience.store", "leases"),
)

_MAX_CACHED = 4096
_BLANK = "\t"
_CEILING = Budget(total=None)


class Plan:
    """The checks for one model on one route, with blanks for the values of the `per` labels.

    The blanks keep the number of plans small however many tenants there are.
    """

    def __init__(self, lines: Sequence[Line], known: Mapping[str, str]) -> None:
        self.lines = lines
        self.known = known
        self.since = max(line.since for line in lines)
        self.until = min(line.until for line in lines)
        hard = [line.gate for line in lines if isinstance(line.gate, Budget) and line.gate.hard]
        self.strict = any(budget.on_store_error == "refuse" for budget in hard)
        self.needs_price = any(budget.unit == "usd" for budget in hard)
        gates = (line.gate for line in lines)
        self.listening = [gate for gate in gates if isinstance(gate, Breaker) and gate.listeners]
        # Fixed text and the names of blanks alternate.
        self._pieces = "\n".join(map(self._write, range(len(lines)))).split(_BLANK)

    def _write(self, index: int) -> str:
        line = self.lines[index]
        same = [
            i
            for i, each in enumerate(self.lines)
            if (each.family, each.per) == (line.family, line.per)
        ]
        # A counter is charged once however many gates check it. A limit set by hand replaces its
        # hard limit if it has one.
        hard = [i for i in same if getattr(self.lines[i].gate, "hard", True)]
        hand_set = line.hand_set if index in (hard or same) else "-"
        values = (
            escape(self.known[name]) if name in self.known else f"{_BLANK}{name}{_BLANK}"
            for name in line.per
        )
        scope = ",".join(map("=".join, zip(line.per, values, strict=True))) or NO_SCOPE
        head = (f"{line.kind}{index == same[0]:d}", f"{line.family}:{scope}", scope, hand_set)
        return "".join(f"{field}\0" for field in (*head, *line.options))

    def text(self, labels: Mapping[str, str]) -> str:
        pieces = self._pieces.copy()
        try:
            for index in range(1, len(pieces), 2):
                pieces[index] = escape(labels[pieces[index]])
        except KeyError as missing:
            name = missing.args[0]
            gate = next(line.gate for line in self.lines if name in line.per)
            raise MissingLabelError(
                f"This call has no {name!r} label, which a {type(gate).__name__} counts by. Make "
                f"it inside `with context({name}=...)`, or give {name}=... to wrap() or @stack()."
            ) from None
        return "".join(pieces)


class Planner:
    """Finds the plan for an attempt, and remembers it for the next like it."""

    def __init__(self, gates: Sequence[Gate]) -> None:
        self._gates = gates
        self._selectors: dict[str, set[str]] = {}
        for gate in gates:
            for name, values in gate.selectors().items():
                self._selectors.setdefault(name, set()).update(values)
        self._variants: dict[Any, list[Gate]] = {}
        self._plans: dict[Any, Plan] = {}

    def cached(self, call: Call, now: float) -> Plan | None:
        """The plan, if it needs no limit function and has been made before."""
        plan = self._plans.get(self._key(call))
        return plan if plan is not None and plan.since <= now < plan.until else None

    async def plan(self, call: Call, provider: str, now: float) -> Plan:
        known = {"model": bare_name(call.model), "provider": provider}
        labels = {**call.labels, **known}
        key = self._key(call)
        gates = self._variants.get(key)
        if gates is None:
            gates = [variant for gate in self._gates if (variant := gate.variant(labels))]
            _remember(self._variants, key, gates)
        limits = [
            {name: await _in_time(call, limit(labels)) for name, limit in gate.functions().items()}
            for gate in gates
        ]
        if any(limits):
            key = (key, repr(limits))
        plan = self._plans.get(key)
        if plan is None or not plan.since <= now < plan.until:
            lines = [_pause(call)]
            for gate, values in zip(gates, limits, strict=True):
                fixed = gate.changed(overrides={}, **values) if values else gate
                lines += fixed.lines(call.route.endpoint, now)
            plan = _remember(self._plans, key, Plan(lines, known))
        return plan

    def for_charging(self, call: Call, provider: str, now: float) -> Plan:
        """The ledgers that a call counts in, for spend that has happened without admission."""
        known = {"model": bare_name(call.model), "provider": provider}
        labels = {**call.labels, **known}
        lines = [_pause(call)]
        for gate in self._gates:
            budget = gate.variant(labels) if isinstance(gate, Budget) else None
            if budget is not None and labels.keys() >= {*budget.labels}:
                unlimited = dict.fromkeys(budget.functions())
                lines += (budget.changed(**unlimited) if unlimited else budget).lines("", now)
        return Plan(lines, known)

    def _key(self, call: Call) -> tuple[Any, ...]:
        route = call.route
        key: tuple[Any, ...] = (call.model, route.provider, route.endpoint, route.credential)
        for name, values in self._selectors.items():
            value = call.labels.get(name)
            key += (value if value in values else None,)
        return key


async def _in_time(call: Call, limit: Any) -> Any:
    """What a limit function gave. An async one may wait on a database that hangs."""
    if not (call.port.is_async and isawaitable(limit)):
        return await call.port.result(limit)
    watch = Watch(user_code=True)
    watch.due = monotonic() + call.deadline - call.clock.monotonic()
    try:
        return await call.port.watched(watch, call.port.result, limit)
    except TimeoutError:
        if watch.fired:
            raise DeadlineExceededError("The deadline passed while a limit was read.") from None
        raise
    finally:
        watch.stop()


def _pause(call: Call) -> Line:
    return Line("p", f"p:{escape(call.route.endpoint)}:{call.route.credential}", ("model",), ())


def run_line(run_id: str, max_cost: Decimal | None) -> Line:
    """A run's ceiling is a total budget on a ledger of its own, which expires when left alone."""
    limit = "-" if max_cost is None else to_units("usd", max_cost)
    gate = None if max_cost is None else _CEILING
    return Line(
        "b", f"b:usd:run:{escape(run_id)}", (), ("usd", "h", limit, f"h{limit}", 1, 0, 1, 1), gate
    )


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value
    return value
