"""Turns files and URLs into the parts of a message."""

import mimetypes
import os
from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from resilience.agents.errors import InputError

Attachment = str | os.PathLike[str]
Attachments = Attachment | Iterable[Attachment]

MAX_BYTES = 100_000_000
"""Of all the files of one call."""

_AUDIO = {".mp3": "mp3", ".wav": "wav"}


def parts_for(attachments: Attachments) -> list[dict[str, Any]]:
    parts, size = [], 0
    for each in (
        [attachments] if isinstance(attachments, str | bytes | os.PathLike) else attachments
    ):
        if not isinstance(each, str | os.PathLike):
            raise InputError(f"An attachment is a path or a URL, not {type(each).__name__}.")
        if isinstance(each, str) and each.lower().startswith(("https://", "http://")):
            parts.append(_link(each))
            continue
        path = Path(each)
        try:
            if not path.is_file():
                raise InputError(f"The attachment {str(path)!r:.200} is missing, or is no file.")
            if (size := size + path.stat().st_size) > MAX_BYTES:
                raise InputError(f"With {str(path)!r}, the attachments pass {MAX_BYTES:,} bytes.")
            parts.append(_file(path))
        except OSError as error:
            name = f"{str(path)!r:.200}"
            raise InputError(f"The attachment {name} cannot be read: {error.strerror}.") from None
    return parts


def _link(url: str) -> dict[str, Any]:
    kind = mimetypes.guess_type(urlsplit(url).path)[0]
    if kind is None or kind.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"file_id": url, "format": kind}}


def _file(path: Path) -> dict[str, Any]:
    data, kind = path.read_bytes(), mimetypes.guess_type(path.name)[0] or ""
    if audio := _AUDIO.get(path.suffix.lower()):
        body = {"data": b64encode(data).decode(), "format": audio}
        return {"type": "input_audio", "input_audio": body}
    if kind == "application/pdf" or (kind.startswith("image/") and "svg" not in kind):
        url = f"data:{kind};base64,{b64encode(data).decode()}"
        if kind == "application/pdf":
            return {"type": "file", "file": {"file_data": url, "filename": path.name}}
        return {"type": "image_url", "image_url": {"url": url}}
    try:
        return {"type": "text", "text": f"{path.name}:\n{data.decode('utf-8-sig')}"}
    except UnicodeDecodeError:
        raise InputError(
            f"The attachment {str(path)!r} is not an image, a PDF, MP3, WAV or UTF-8 text."
        ) from None
