"""`stack.run`: a ceiling and a deadline for one job, however many calls it makes."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Token
from decimal import Decimal
from functools import wraps
from inspect import iscoroutinefunction
from math import inf
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from budgets.labels import label_value
from budgets.ledger import LEDGER_LUA, from_units
from budgets.money import Amount, usd
from budgets.options import Duration, seconds
from resilience.core.errors import DeadlineExceededError
from resilience.core.records import RunRecord
from resilience.core.scope import Scope, active_scope, current_scope, restore_scope, script_scopes
from resilience.engine.setup import Setup
from resilience.gates.plan import Plan, run_line

if TYPE_CHECKING:
    from resilience.engine.parts import Part

F = TypeVar("F", bound=Callable[..., Any])

MAX_DEPTH = 64


class Run:
    """Use it in `with` or `async with`. Runs with one `id` share one ceiling, on any host."""

    def __init__(
        self,
        setup: Setup,
        name: str,
        max_cost: Amount | None,
        timeout: Duration | None,
        id: object,
    ) -> None:
        self.name = label_value("run name", name)
        self.max_cost = None if max_cost is None else usd(max_cost, "max_cost")
        self.timeout = inf if timeout is None else seconds(timeout, "timeout")
        self.record = RunRecord(self.name, {}, self.max_cost, setup.clock.time())
        self.id = self.record.run_id = self.record.id if id is None else label_value("run id", id)
        self._setup = setup
        self._place = setup.namespace.place
        self._line = run_line(self.id, self.max_cost)
        self._plans: dict[tuple[Plan, str, tuple[Run, ...]], Plan] = {}
        self._scope: Scope | None = None
        self._token: Token[Scope | None] | None = None

    def __enter__(self) -> Self:
        outer, clock, record = current_scope(), self._setup.clock, self.record
        if self._scope is not None:
            raise RuntimeError("A run is entered once. Use run.bind(), or its id, to share it.")
        if len(outer.runs) >= MAX_DEPTH:
            raise ValueError(f"Runs can be nested {MAX_DEPTH} deep, and no deeper.")
        record.labels, record.metadata, record.started = outer.labels, outer.metadata, clock.time()
        if outer.parent is not None:
            record.nest_in(outer.parent)
        self._scope = outer.replace(
            setups=tuple(dict.fromkeys((*outer.setups, self._setup))),
            runs=(*outer.runs, self),
            parent=record,
            deadline=min(outer.deadline, clock.monotonic() + self.timeout),
        )
        self._token = active_scope.set(self._scope)
        if _in_a_script():
            script_scopes.append(self._scope)
        self._setup.telemetry.started(record)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._token is not None
        restore_scope(self._token)
        if self._scope in script_scopes:
            script_scopes.remove(self._scope)
        record = self.record
        record.duration_ms = (self._setup.clock.time() - record.started) * 1000
        if error is not None:
            record.status = "timeout" if isinstance(error, DeadlineExceededError) else "error"
            record.error = record.error_class = type(error).__name__
        elif record.status == "running":
            record.status = "success"
        self._setup.telemetry.finished(record, True)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.__exit__(_, error, __)

    def bind(self, function: F) -> F:
        """The function, made to run inside this run on whatever thread calls it."""
        if self._scope is None:
            raise RuntimeError("Enter the run before binding a function to it.")
        # Labels given since the run began go along too.
        scope = current_scope() if self in current_scope().runs else self._scope

        @wraps(function)
        def bound(*args: Any, **kwargs: Any) -> Any:
            token = active_scope.set(scope)
            try:
                return function(*args, **kwargs)
            finally:
                restore_scope(token)

        @wraps(function)
        async def bound_async(*args: Any, **kwargs: Any) -> Any:
            token = active_scope.set(scope)
            try:
                return await function(*args, **kwargs)
            finally:
                restore_scope(token)

        return cast("F", bound_async if iscoroutinefunction(function) else bound)

    def part(self, *, max_cost: Amount | None = None, timeout: Duration | None = None) -> "Part":
        """A stretch of this run with less of its money or time, which lists its calls."""
        from resilience.engine.parts import Part

        return Part(self, max_cost, timeout)

    @property
    def spent(self) -> Decimal:
        """What all who share the run have spent. It reads the store; async code has `aspent`."""
        self._setup.steering.sync()
        source = LEDGER_LUA + "return whole(ledger.decode(call('GET', prefix .. ARGV[2])).spent)"
        return from_units("usd", self._setup.steering.execute(source, f"{self._line.family}:-"))

    async def aspent(self) -> Decimal:
        return await asyncio.to_thread(lambda: self.spent)

    @property
    def time_left(self) -> float:
        """Seconds until this run, or one around it, must end."""
        if self._scope is None:
            return self.timeout
        return max(self._scope.deadline - self._setup.clock.monotonic(), 0.0)

    def extend(self, plan: Plan, place: str, runs: "tuple[Run, ...]") -> Plan:
        """The plan with the ceilings of those runs, this the last, that the place keeps."""
        key = (plan, place, runs[:-1])
        extended = self._plans.get(key)
        if extended is None:
            if len(self._plans) > 256:
                self._plans.clear()
            lines = [run._line for run in runs if run._place == place]
            extended = self._plans[key] = Plan([*plan.lines, *lines], plan.known)
        return extended

    def __repr__(self) -> str:
        return f"<Run {self.name!r} {self.id}>"


def _in_a_script() -> bool:
    """On the main thread with no event loop, other threads can only be the job's own."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and asyncio._get_running_loop() is None
