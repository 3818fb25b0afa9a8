"""What an agent's call gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from resilience.core.records import CallRecord


def fields_of(content: Any) -> Mapping[Any, Any]:
    """The named parts of a mapping, pydantic model, dataclass or named tuple."""
    if isinstance(content, BaseModel):
        return dict(content)
    if is_dataclass(type(content)):
        return {each.name: getattr(content, each.name) for each in fields(content)}
    if isinstance(content, tuple) and hasattr(content, "_fields"):
        return dict(zip(content._fields, content, strict=True))
    return content if isinstance(content, Mapping) else {}


class Content:
    """Gives item access into `content`."""

    content: Any

    def __getitem__(self, key: Any) -> Any:
        return ((isinstance(key, str) and fields_of(self.content)) or self.content)[key]

    def __contains__(self, key: object) -> bool:
        return key in fields_of(self.content)

    def get(self, key: Any, default: Any = None) -> Any:
        return fields_of(self.content).get(key, default)


@dataclass(eq=False, repr=False)
class Result(Content):
    """The parsed `content` and raw `text` of a reply, and every attribute of the call's record."""

    content: Any
    text: str
    record: CallRecord

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "record":
            raise AttributeError(name)
        return getattr(self.record, name)

    def to_dict(self) -> dict[str, Any]:
        return {"content": to_jsonable_python(self.content, fallback=str), **self.record.to_dict()}

    def __repr__(self) -> str:
        return f"<Result {self.content!r:.80} of {self.record.chosen_model}>"


@dataclass(frozen=True)
class DryRun:
    """What a call would send, and the most that it could cost. A cost is None if unpriced."""

    model: str
    system_prompt: str | None
    user_prompt: str
    messages: list[dict[str, Any]] = field(repr=False)
    max_cost: Decimal | None
    """One request to `model`."""
    max_total_cost: Decimal | None
    """Every retry and fallback, were each one billed in full."""
