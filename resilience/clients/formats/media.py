"""Bounds images, audio, video and documents by what they cost, not by their base64."""

import base64
import re
from typing import Any, Final, NamedTuple

from resilience.clients.formats.families import Family
from resilience.clients.formats.values import Fields, fields, text, utf8_size

_PAGE_TEXT: Final = 5_000
_PAGE: Final = re.compile(rb"/Type\s*/Page\b")
_TEXT_KINDS: Final = re.compile(r"^text|json|xml|^(txt|md|csv|html)$")
# The fewest bytes that hold a second: 8 kHz at 8 bits, and the lowest bit rate of Opus.
_WAV_SECOND: Final = 8_000
_COMPRESSED_SECOND: Final = 750


class Media(NamedTuple):
    most: int
    likely: int
    bounded: bool = True
    audio: bool = False
    image: bool = False


_REMOTE: Final = Media(0, 2_000, bounded=False)


def media(family: Family, kind: str, data: Any) -> Media:
    """`kind` is a MIME type or a file format. `data` is bytes, base64, a data URL or None."""
    if isinstance(data, str) and data.startswith("data:"):
        comma = data.find(",", 0, 200)
        kind = kind if kind == "image" else data[5:comma] or kind
        size = (len(data) - comma) * 3 // 4
    elif isinstance(data, str) and "://" not in data[:16]:
        size = len(data) * 3 // 4
    else:
        size = len(data) if isinstance(data, (bytes, bytearray)) else 0
    if kind.startswith("image"):
        return Media(family.image, min(family.image // 2, 1_500), image=True)
    if not size:
        return _REMOTE._replace(audio=kind.startswith("audio"))
    if kind.startswith("audio"):
        seconds = size // (_WAV_SECOND if "wav" in kind else _COMPRESSED_SECOND) + 1
        return Media(seconds * family.audio_second, size // 500, audio=True)
    if kind.startswith("video"):  # a still picture can fill an hour with very few bytes
        return Media(size // 50, size // 500, bounded=False, audio=True)
    if _TEXT_KINDS.search(kind):
        return Media(size + 64, size // 4)
    if pages := _pages(data):
        return Media(pages * (_PAGE_TEXT + min(family.image, 26_000)), pages * 1_500)
    # Compressed in a way that hides how much it holds.
    return Media(size // 4, size // 40, bounded=False)


def _pages(data: str | bytes) -> int:
    """The pages of a PDF, or 0 where they cannot be counted."""
    try:
        if isinstance(data, str):
            text = data[data.find(",", 0, 200) + 1 :]  # in either alphabet
            data = base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        return 0
    if not data.startswith(b"%PDF") or b"/ObjStm" in data:
        return 0
    return sum(1 for _ in _PAGE.finditer(data))


def typed_part(family: Family, kind: str, part: Fields) -> Media | None:
    """A part of OpenAI's or Anthropic's. None if it is made of text, to be sized as such."""
    if "image" in kind or kind == "computer_screenshot":
        return media(family, "image", None)
    body = part.get(kind) or part.get("source")
    body = part if body is None else {"url": body} if isinstance(body, str) else fields(body)
    if body.get("type") in ("text", "content", "text-plain"):
        return None
    data = next((found for key in _DATA_KEYS if (found := body.get(key))), None)
    mime = text(body.get("media_type") or body.get("mime_type") or body.get("format")) or ""
    if not mime.startswith(medium := "audio" if "audio" in kind else "video" * ("video" in kind)):
        mime = f"{medium}/{mime}"
    found = media(family, mime, data)
    notes = sum(utf8_size(text(part.get(key)) or "") for key in ("title", "context"))
    return found._replace(most=found.most + notes)


def keyed_part(family: Family, key: str, part: Any) -> Media | None:
    """A part of Gemini's or Bedrock's, which the key names. None if it is made of text."""
    body = fields(part)
    if key in ("inline_data", "inlineData", "file_data", "fileData"):
        mime = text(body.get("mime_type") or body.get("mimeType")) or ""
        return media(family, mime, body.get("data"))
    source = fields(body.get("source"))
    if source.get("text") or source.get("content") or not (source or body.get("id")):
        return None
    kind = text(body.get("format")) or ""
    return media(family, kind if key == "document" else f"{key}/{kind}", source.get("bytes"))


_DATA_KEYS: Final = ("data", "file_data", "base64", "url", "audio_url")
PART_TYPES: Final = frozenset(
    {
        *("image", "image_url", "input_image", "computer_screenshot", "image_generation_call"),
        *("audio", "audio_url", "input_audio"),
        *("video", "video_url", "input_video", "input_video_reference"),
        *("file", "input_file", "document", "document_url", "container_upload", "item_reference"),
    }
)
PART_KEYS: Final = frozenset(
    {"inline_data", "inlineData", "file_data", "fileData", "image", "audio", "video", "document"}
)
