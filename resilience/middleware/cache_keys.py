"""What makes two calls identical."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError

from resilience.core.call import Call
from resilience.core.records import new_id
from resilience.core.route import Route

_NO_EFFECT = ("timeout", "request_timeout")
_SERVER_STATE = ("conversation", "background")
"""With these the provider's answer is not the request's alone, or is not ready yet."""


def content_of(call: Call) -> Any:
    """The request as a key covers it, or None if it must always be sent."""
    request = call.request
    if call.route.user_code:
        return request, vars(call)["args"] if _has_nameless_arguments(call.route) else ()
    if any(map(request.get, _SERVER_STATE)):
        return None
    # Only the top level is sorted: the order of a schema's fields shapes the reply.
    return [(name, request[name]) for name in sorted(request) if name not in _NO_EFFECT]


def digest(call: Call, *parts: Any) -> str | None:
    """The key for these parts on the call's route. None if a value has no faithful text."""
    route = call.route
    circumstances = _identity(route) if route.user_code else route.circumstances(call)
    if circumstances is None:
        return None
    way = (type(route).__name__, route.format.name, route.endpoint, route.credential)
    try:
        text = _encode((way, circumstances, call.model, call.stream, parts))
    except (TypeError, ValueError, RecursionError, PydanticUserError):
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return {"\0model": (type(value).__qualname__, value.__pydantic_private__), **dict(value)}
    if isinstance(value, type) and issubclass(value, BaseModel):
        return {"\0schema": _schema(value)}
    if isinstance(value, bytes | bytearray):
        return {"\0bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, Enum | Decimal | UUID | date | time | timedelta):
        return {"\0value": repr(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__name__ in ("NotGiven", "Omit"):
        return {"\0omitted": True}
    raise TypeError


_encode = json.JSONEncoder(default=_plain, separators=(",", ":")).encode


@lru_cache(maxsize=256)
def _schema(model: type[BaseModel]) -> Any:
    return model.model_json_schema()


@lru_cache(maxsize=1024)
def _has_nameless_arguments(route: Any) -> bool:
    """A function's request has its arguments by name, and so lacks its `*args`."""
    parameters = inspect.signature(route.function).parameters.values()
    return any(each.kind is each.VAR_POSITIONAL for each in parameters)


@lru_cache(maxsize=1024)
def _identity(route: Route) -> Any:
    """A function is known by its name and code. One that carries state is like no other."""
    function = getattr(route, "function", None)
    if not isinstance(function, FunctionType) or function.__closure__:
        return new_id()
    code = hashlib.sha256(repr(_text_of(function.__code__)).encode()).hexdigest()
    return function.__module__, function.__qualname__, code


def _text_of(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_text_of(each) for each in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
