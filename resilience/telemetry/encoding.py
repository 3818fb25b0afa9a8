"""JSON for values that users supply, which may be anything."""

import dataclasses
import json
from collections.abc import Mapping, Set
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel


def _known(value: Any) -> Any:
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID | PurePath | timedelta):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    if isinstance(value, Set):
        return list(value)
    if dataclasses.is_dataclass(type(value)):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
    return f"<{type(value).__name__}>"  # Not its repr, which may show a key.


_strict = json.JSONEncoder(default=_known, skipkeys=True, allow_nan=False, separators=(",", ":"))


def to_json(value: Any) -> str:
    """One line of ASCII. What JSON cannot hold is replaced by a word on what it was."""
    try:
        return _strict.encode(value)
    except (ValueError, RuntimeError):
        pass
    try:
        with_nan = json.dumps(value, default=_known, skipkeys=True)
        return _strict.encode(json.loads(with_nan, parse_constant=str))
    except (ValueError, RuntimeError):  # It contains itself, is too deep, or is being changed.
        return f'"<unreadable {type(value).__name__}>"'


def object_to_json(values: Mapping[str, Any]) -> str:
    """As `to_json`, but one bad value does not take the others with it."""
    text = to_json(values)
    if text.startswith("{"):
        return text
    return to_json({name: json.loads(to_json(value)) for name, value in values.items()})
