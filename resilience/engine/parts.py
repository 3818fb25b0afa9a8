"""`run.part`: a stretch of a run with less of its money or time, and the calls made in it."""

from contextvars import Token
from math import inf
from typing import Self

from budgets.money import Amount
from budgets.options import Duration, seconds
from resilience.core.records import CallRecord
from resilience.core.scope import Scope, active_scope, current_scope, restore_scope, script_scopes
from resilience.engine.runs import Run, _in_a_script


class _InParts(Scope):
    """Its deadline can be brought forward, and so can that of every copy made inside it."""

    parts: "tuple[Part, ...]" = ()

    @property
    def deadline(self) -> float:
        return min([vars(self).get("deadline", inf), *(part._ends for part in self.parts)])

    @deadline.setter
    def deadline(self, value: float) -> None:
        vars(self)["deadline"] = value


class Part:
    """Use it in `with`, inside its run. It adds nothing to the trace.

    Its calls are refused once the whole run's spend would pass `max_cost`.
    """

    stopped = False
    _token: Token[Scope | None]

    def __init__(self, run: Run, max_cost: Amount | None, timeout: Duration | None) -> None:
        self._run = run
        self._timeout = inf if timeout is None else seconds(timeout, "timeout")
        # A second ceiling on the run's own ledger.
        self._ceiling = (
            None if max_cost is None else Run(run._setup, run.name, max_cost, None, run.id)
        )
        self._seen: list[CallRecord] = []

    def __enter__(self) -> Self:
        outer = current_scope()
        if self._run not in outer.runs:
            raise RuntimeError("Enter a part inside its run.")
        self._ends = self._run._setup.clock.monotonic() + self._timeout
        scope = self._scope = _InParts()
        vars(scope).update(vars(outer))
        scope.parts, scope.collectors = (*scope.parts, self), (*outer.collectors, self._seen)
        if self._ceiling is not None:
            scope.runs, self._ceiling._scope = (*outer.runs, self._ceiling), scope
        self._token = active_scope.set(scope)
        if _in_a_script():
            script_scopes.append(scope)
        return self

    def __exit__(self, *_: object) -> None:
        restore_scope(self._token)
        if self._scope in script_scopes:
            script_scopes.remove(self._scope)

    def stop(self) -> None:
        """End its time now, so that whatever still runs in it can begin no more calls."""
        self.stopped = True
        self._ends = min(self._ends, self._run._setup.clock.monotonic())

    @property
    def calls(self) -> list[CallRecord]:
        """The records of the calls begun in it so far, in this process."""
        # A decorated function that only makes other calls is no call itself.
        return [each for each in self._seen if each.model or each.attempts]

    @property
    def time_left(self) -> float:
        return max(self._scope.deadline - self._run._setup.clock.monotonic(), 0.0)
