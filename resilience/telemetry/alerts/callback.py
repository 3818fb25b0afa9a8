"""A function as a destination."""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from pydantic import Field, field_validator

from resilience.telemetry.alerts.alert import Alert
from resilience.telemetry.alerts.destination import DeliveryError, Destination, fingerprint

_places: "WeakValueDictionary[tuple[str, int, int], Callback]" = WeakValueDictionary()


class Callback(Destination):
    """Calls `function(alert)`, which may be async, in one worker of the fleet."""

    ATTEMPTS: ClassVar[int] = 3

    function: Callable[[Alert], object] = Field(repr=False)
    name: str | None = None
    """Workers whose callbacks have one name share the work. By default, where it is defined."""
    digest: bool = False

    def __init__(self, function: Callable[[Alert], object] | None = None, **options: Any) -> None:
        options["function"] = function
        super().__init__(**options)

    @field_validator("function", mode="plain")
    @classmethod
    def _check_function(cls, function: Any) -> Any:
        if not callable(function) or isinstance(function, type):
            kind = "class" if isinstance(function, type) else type(function).__name__
            raise ValueError(f"give a function that takes an Alert, not a {kind}.")
        return function

    @property
    def title(self) -> str:
        return f"Callback {self.name or _origin(self.function)}"

    def address(self) -> str:
        if self.name is not None:
            return fingerprint("named", self.name)
        # Two lambdas, or the `append` of two lists, have one origin. Workers that run the same
        # code meet them in the same order.
        origin = _origin(self.function)
        peers = [(n, other) for (name, n, _), other in list(_places.items()) if name == origin]
        same = (n for n, other in peers if other.function == self.function)
        free = (n for n in itertools.count() if all(n != taken for taken, _ in peers))
        place = next(itertools.chain(same, free))
        _places[origin, place, id(self)] = self
        return fingerprint(origin, str(place))

    def send(self, alert: Alert) -> None:
        try:
            result = self.function(alert)
            if inspect.isawaitable(result):
                asyncio.run(self._finish(result))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise DeliveryError(f"it raised {type(error).__name__}") from None

    async def _finish(self, result: Awaitable[object]) -> None:
        await asyncio.wait_for(result, self.timeout)


def _origin(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    module = getattr(named, "__module__", None) or "builtins"
    if module in ("__main__", "__mp_main__"):
        code = getattr(named, "__code__", None)
        module = Path(code.co_filename).stem if code else "__main__"
    return f"{module}.{named.__qualname__}"
