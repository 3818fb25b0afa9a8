"""A decorated function as a route: its arguments are the request, and its result the reply."""

import inspect
import io
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from resilience.clients.errors import classify
from resilience.clients.formats.detect import ANY
from resilience.core.call import Call
from resilience.core.errors import UnsuitableTargetError
from resilience.core.failure import Failure
from resilience.core.format import Request
from resilience.core.port import Port
from resilience.core.route import Source, Target
from resilience.engine.function_attempt import UserCode

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class FunctionCall(Call):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: Request
    """The arguments by name, before any layer changed them."""
    takes_model: bool


class FunctionRoute(UserCode):
    format = ANY
    has_run = False

    def __init__(self, function: Callable[..., Any], model: str | None) -> None:
        super().__init__(getattr(function, "__qualname__", type(function).__name__))
        self.function = function
        self._model = model
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._rest = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        self._is_async = inspect.iscoroutinefunction(function)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], port: Port) -> FunctionCall:
        request = self._defaults | kwargs
        if args:
            request.update(zip(self._positional, args))  # noqa: B905
        model = request.get("model")
        named = isinstance(model, str) and model != ""
        model = model if named else self._model or self.reported_model
        call = FunctionCall(self, model or "", request, port)
        call.args, call.kwargs, call.given = args, kwargs, request
        call.takes_model = named or (request.get("model", "") is None and bool(self._model))
        return call

    def send(self, call: Call) -> Any:
        assert isinstance(call, FunctionCall)
        args, kwargs, self.has_run = call.args, call.kwargs, True
        if call.request is not call.given or (
            call.takes_model and call.given["model"] != call.model
        ):
            args, kwargs = self._changed_arguments(call)
        if call.port.is_async and not self._is_async:
            return self._send_later(call.port, args, kwargs)
        return self.function(*args, **kwargs)

    async def _send_later(self, port: Port, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return await port.result(self.function(*args, **kwargs))

    def _changed_arguments(self, call: FunctionCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
        request = {**call.request, "model": call.model} if call.takes_model else call.request
        bound = self._signature.bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        for name, value in request.items():
            if name in self._signature.parameters:
                bound.arguments[name] = value
            elif self._rest is not None:
                bound.arguments[self._rest][name] = value
        return bound.args, bound.kwargs

    def source(self, call: Call, reply: Any) -> Source | None:
        is_stream = _is_stream(type(reply), call.port.is_async)  # type: ignore[arg-type]
        # With no model there is nothing to settle, but a generator's requests are yet to be made.
        if not is_stream or not (
            call.model or inspect.isgenerator(reply) or inspect.isasyncgen(reply)
        ):
            return None
        close = call.port.is_async and getattr(reply, "aclose", None)
        return reply, close or getattr(reply, "close", lambda: None)

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        return classify(error)

    def retarget(self, call: Call, target: Target) -> Call:
        assert isinstance(call, FunctionCall)
        if self.seen_models:  # The request inside takes the target's client and parameters.
            return call.replace(model=target.model)
        # One that has never run, as in a worker that starts in an outage, may yet prove to be such.
        untried = call.takes_model and not self.has_run and target.model != call.model
        if untried and target.client is not None:
            return call.replace(model=target.model)
        if not call.takes_model:
            raise UnsuitableTargetError(f"{self.name} has no `model` parameter to change")
        if self._rest is None and (
            unknown := {*(target.params or ())} - {*self._signature.parameters}
        ):
            raise UnsuitableTargetError(f"{self.name} has no parameter {unknown.pop()!r}")
        return super().retarget(call, target)


@lru_cache(maxsize=256)
def _is_stream(kind: type, is_async: bool) -> bool:
    iterator = AsyncIterator if is_async else Iterator
    return issubclass(kind, iterator) and not issubclass(kind, io.IOBase)
