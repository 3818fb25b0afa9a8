"""Bounds a request's input tokens. No tokenizer makes more than one token of a byte."""

import marshal
from collections.abc import Mapping
from functools import lru_cache
from types import GenericAlias
from typing import Any, Final

from budgets.usage import Usage
from resilience.clients.formats.families import family_of
from resilience.clients.formats.media import (
    PART_KEYS,
    PART_TYPES,
    Media,
    keyed_part,
    media,
    typed_part,
)
from resilience.clients.formats.values import Fields, fields, items, limit, text, utf8_size
from resilience.core.format import Demand

MAX_DEPTH: Final = 200
SEARCHES: Final = 10
"""How many searches are held for, when the request sets no limit."""

_MESSAGE: Final = 16
_TEXT: Final = ("text", "input_text", "output_text")
_OTHER_MODEL_TOKENS: Final = 8_000
_DATA_KEYS: Final = frozenset({"input", "args", "response", "json", "tools"})
"""These hold the user's own data, in which {"type": "image"} is no image."""
_SEALED_KEYS: Final = frozenset({"signature", "thoughtSignature", "encrypted_content"})
"""Encrypted reasoning, which takes far more bytes to the token than text does."""
_CACHE_KEYS: Final = frozenset({"cache_control", "cachePoint"})
_SPECIAL_KEYS: Final = _DATA_KEYS | _CACHE_KEYS | PART_KEYS
_FUNCTION_TOOLS: Final = frozenset({"function", "custom", "namespace", "object"})
_FUNCTION_KEYS: Final = frozenset(
    {"name", "title", "function", "toolSpec", "cachePoint"}
    | {"function_declarations", "functionDeclarations"}
)
_CALLER_RUN_TOOLS: Final = (
    *("bash_", "text_editor_", "computer", "memory_", "browser_toolset"),
    *("local_shell", "apply_patch"),
)
_DEARER_TIERS: Final = frozenset({"priority", "fast", "ultrafast"})


class Size:
    """Adds up one request. `most` gathers the kinds of token and the fees that it can incur."""

    __slots__ = ("bytes", "family", "fixed", "likely", "most", "open_ended")

    def __init__(self, model: str) -> None:
        self.family = family = family_of(model)
        self.most = Usage()
        self.bytes = 0
        self.fixed = family.prompt
        self.likely = 0
        self.open_ended = False
        if family.caches_unasked:
            self.most.cache_write_tokens = 1
        if family.searches_unasked:
            self.searches(None)

    def demand(self, cap: int | None, choices: int | None = 1) -> Demand:
        most = self.most
        most.input_tokens = self.bytes + self.fixed
        likely = (self.bytes + 3) // 4 + self.likely
        return Demand(most, likely, cap, choices or 1, self.open_ended)

    def content(self, value: Any) -> None:
        """Add messages, a system prompt or anything else that may hold media."""
        self.bytes += self._walk(value, 0)

    def prompts(self, value: Any) -> int:
        """Add a prompt or a list of them, as text or token ids, and say how many there are."""
        listed = items(value)
        if listed and type(listed[0]) is int:
            listed = [listed]
        if listed and items(listed[0]):
            tokens = sum(len(items(ids)) for ids in listed)
            self.fixed += tokens
            self.likely += tokens
        else:
            self.content(value)
        return len(listed) or 1

    def schema(self, value: Any) -> None:
        """Add tool definitions or an output schema, and the instructions that come with them."""
        size = self._data(value, 0)
        self.fixed += size + self.family.tools
        self.likely += size // 6 + self.family.likely_tools

    def tools(self, tools: Any) -> None:
        self.schema(tools)
        for each in items(tools):
            tool = fields(each)
            if marker := tool.get("cache_control") or tool.get("cachePoint"):
                self.cache(marker)
            if kind := text(tool.get("type")):
                if kind not in _FUNCTION_TOOLS:
                    self._provider_tool(kind, tool.get("max_uses"))
                if "advisor" in kind:
                    self.other_model(fields(tool.get("parameters") or tool).get("model"))
            elif isinstance(tool, Mapping) and not (tool.get("name") or tool.get("title")):
                for key, value in tool.items():
                    if value is not None and key not in _FUNCTION_KEYS:
                        self._provider_tool(str(key), None)

    def cache(self, marker: Any) -> None:
        self.most.cache_write_tokens = 1
        if fields(marker).get("ttl") not in (None, "5m", "30m"):
            self.most.long_cache_write_tokens = 1

    def service_tier(self, tier: Any) -> None:
        """Only a dearer tier is held for: a provider may serve a cheaper one at standard rates."""
        if (name := (text(tier) or "").lower()) in _DEARER_TIERS:
            self.most.service_tier = name

    def searches(self, most: Any) -> None:
        self.open_ended = True
        self.most.web_searches += limit(most) or SEARCHES

    def other_model(self, model: Any) -> None:
        """Hold for a model that the provider may hand the request to, which may be dearer."""
        self.open_ended = True
        work = Usage(self.bytes + self.fixed + _OTHER_MODEL_TOKENS, _OTHER_MODEL_TOKENS)
        self.most.extras += ((text(model), work),)

    def output_modalities(self, modalities: Any) -> None:
        for modality in items(modalities):
            if (name := (text(modality) or "").lower()) in ("audio", "image", "video"):
                setattr(self.most, f"output_{name}_tokens", 1)

    def _provider_tool(self, kind: str, most_uses: Any) -> None:
        if kind.startswith(_CALLER_RUN_TOOLS):  # the provider adds only its definition
            self.fixed += 10_000 if "toolset" in kind else 2_500
            self.likely += 1_000
            return
        self.open_ended = True
        name = kind.lower().replace("_", "")
        if "filesearch" in name:
            self.most.file_searches += SEARCHES
        elif "websearch" in name or "googlesearch" in name:
            self.searches(most_uses)

    def _data(self, value: Any, depth: int) -> int:
        try:
            # Never shorter than the JSON's tokens, and ten times as fast as walking it.
            return len(marshal.dumps(value, 2))
        except ValueError:
            return self._walk(value, depth, plain=True)

    def _walk(self, value: Any, depth: int, plain: bool = False) -> int:
        kind = type(value)
        if kind is str:
            return utf8_size(value)
        if depth > MAX_DEPTH:
            raise ValueError(
                f"the request is nested more than {MAX_DEPTH} levels deep, or contains itself"
            )
        if kind is dict:
            return self._mapping(value, depth + 1, plain)
        if kind is not list and kind is not tuple:
            return self._object(value, depth + 1, plain)
        total = 0
        for item in value:
            # Plain messages and text parts are most of any request, so they are sized in line.
            if type(item) is dict and (keys := len(item)) <= 2:
                if "role" in item:
                    said = item.get("content") or item.get("parts")
                    if type(said) is list:
                        total += _MESSAGE + self._walk(said, depth + 2, plain)
                        continue
                else:
                    said = item.get("text") if keys == 1 or item.get("type") in _TEXT else None
                if type(said) is str and not plain:
                    total += _MESSAGE + (len(said) if said.isascii() else utf8_size(said))
                    continue
            total += self._walk(item, depth + 1, plain) + 1
        return total

    def _mapping(self, part: Fields, depth: int, plain: bool) -> int:
        kind = None if plain else part.get("type")
        if type(kind) is str:
            if kind in PART_TYPES and self._media(typed_part(self.family, kind, part)):
                if marker := part.get("cache_control"):
                    self.cache(marker)
                return _MESSAGE
            if kind == "reasoning" and not part.get("encrypted_content"):
                self.open_ended = True  # the provider puts back what it has stored
        total = 0
        for key, value in part.items():
            if value is None:
                continue
            total += utf8_size(key) + 2 if type(key) is str else 24
            if type(value) is str:
                total += len(value) if value.isascii() else utf8_size(value)
                if key in _SEALED_KEYS:
                    self.likely -= len(value) // 5
            elif plain or key not in _SPECIAL_KEYS:
                total += self._walk(value, depth, plain)
            elif key in _DATA_KEYS:
                total += self._data(value, depth)
            elif key in _CACHE_KEYS:
                self.cache(value)
            elif not self._media(keyed_part(self.family, key, value)):
                total += self._walk(value, depth)
        return total

    def _object(self, value: Any, depth: int, plain: bool) -> int:
        if isinstance(value, str):
            return utf8_size(value)
        if isinstance(value, (bytes, bytearray)):
            return len(value)
        if value is None or isinstance(value, (int, float)):
            return len(repr(value))
        if isinstance(value, (list, tuple, set, frozenset)):
            return self._walk(list(value), depth, plain)
        if isinstance(value, GenericAlias):  # a schema such as list[Recipe]
            return self._walk(value.__args__, depth, plain)
        if isinstance(value, type) and hasattr(value, "model_json_schema"):
            return _schema_size(value)
        if isinstance(found := fields(value), Mapping) and not isinstance(value, type):
            if found.get("uri") and (mime := text(found.get("mime_type"))):  # an uploaded file
                self._media(media(self.family, mime, None))
            return self._mapping(found, depth, plain)
        if type(value).__name__ not in ("NotGiven", "Omit", "Unset"):
            self.open_ended = True  # such as a generator, which sizing would use up
        return 0

    def _media(self, found: Media | None) -> bool:
        """Add a part. False if its bytes are still to be counted."""
        if found is None:
            return False
        self.fixed += found.most
        self.likely += found.likely
        self.open_ended |= not found.bounded
        self.most.input_audio_tokens |= found.audio
        self.most.input_image_tokens |= found.image
        return found.most > 0


@lru_cache(maxsize=256)
def _schema_size(model: Any) -> int:
    return len(marshal.dumps(model.model_json_schema(), 2))


def output_size(output: Any) -> int:
    """The bytes of a reply's output, for an estimate when it reports no usage."""
    size = Size("")
    try:
        size.content(output)
    except ValueError:
        return 0
    return size.bytes
