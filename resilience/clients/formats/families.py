"""What each family of models adds to a request, in tokens, at most."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Final


@dataclass(frozen=True, slots=True)
class Family:
    prompt: int = 128
    """The chat template, with any system prompt that is built in."""
    tools: int = 800
    """The instructions that come with tools or an output schema."""
    image: int = 16_400
    """The largest image that the model takes."""
    audio_second: int = 32
    openai: bool = False
    caches_unasked: bool = False
    """Cache writes may be billed though the request asks for none."""
    searches_unasked: bool = False
    """The model itself runs searches or other tools."""
    likely_tools: int = 20


def _openai(image: int, *, searches: bool = False, caches: bool = False) -> Family:
    return Family(16, 200, image, 10, True, caches, searches)


_FAMILIES: Final = (
    (r"claude", Family(prompt=64, tools=900, image=4_800, likely_tools=500)),
    (r"gemini", Family(prompt=16, tools=200, image=4_400)),
    (r"gpt-oss", Family(tools=200)),
    (r"gpt-.*search|o\d.*deep-research", _openai(3_800, searches=True)),
    (r"gpt-4o-mini", _openai(48_200)),  # bills an image as 33 times the tokens of gpt-4o
    (r"gpt-4o|gpt-3", _openai(1_500)),
    (r"gpt-4|gpt-5(\.[123])?(-|$)|(^|/)o\d(-|$)", _openai(3_800)),
    (r"gpt-", _openai(36_000, caches=True)),  # these take images at their original size
    (r"grok|magistral", Family(prompt=800)),
    (r"(^|/)(compound|sonar)", Family(searches_unasked=True)),
)
_UNKNOWN: Final = Family(caches_unasked=True, likely_tools=150)


@lru_cache(maxsize=4096)
def family_of(model: str) -> Family:
    name = model.lower()
    return next((family for pattern, family in _FAMILIES if re.search(pattern, name)), _UNKNOWN)
