"""Turns whatever users hand over into values that JSON and both databases can hold."""

import hashlib
from base64 import b64encode
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from math import isfinite
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

MAX_DEPTH = 64
MAX_COLUMN_BYTES = 400
"""Several such columns make one index entry, of which PostgreSQL allows 2,700 bytes."""
BYTES = "$base64"


class Copier:
    """Copies values, and notes whether anything could only be named and not copied."""

    lossy = False

    def __init__(self, room: int) -> None:
        self._room = room

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._room -= len(value) + 8 if isinstance(value, str | bytes) else 8
        if self._room < 0 or depth > MAX_DEPTH:
            raise OverflowError
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, str):
            return encodable(value)
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float):
            return value if isfinite(value) else str(value)
        if isinstance(value, BaseModel):
            given = value.model_fields_set
            value = {name: item for name, item in value if name in given and item is not None}
        if isinstance(value, Mapping):
            return {encodable(str(k)): self.copy(v, depth + 1) for k, v in list(value.items())}
        if isinstance(value, list | tuple | set | frozenset):
            return [self.copy(item, depth + 1) for item in list(value)]
        if isinstance(value, bytes):
            return {BYTES: b64encode(value).decode()}
        if isinstance(value, Decimal | date | UUID | PurePath):
            return str(value)
        # An unknown object's text may hold a key, and reading an iterator would use it up.
        self.lossy = True
        return f"<{value.__name__ if isinstance(value, type) else type(value).__name__}>"


def plain(value: Any, room: int) -> Any:
    """A copy of about `room` bytes at most, or else a note in its place."""
    try:
        return Copier(room).copy(value)
    except OverflowError:
        return {"not_stored": f"larger than {room:,} bytes, or nested more than {MAX_DEPTH} deep"}


def encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=4096)
def column_text(text: str) -> str:
    """Text for an indexed column. Long texts are cut, and stay distinct."""
    data = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(data) <= MAX_COLUMN_BYTES:
        return data.decode()
    digest = hashlib.sha256(data).hexdigest()[:12]
    return f"{data[: MAX_COLUMN_BYTES - 16].decode(errors='ignore')}…{digest}"
