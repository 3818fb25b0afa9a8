"""The binary framing of AWS event streams."""

import struct
import zlib

from resilience.testing.protocols.base import Json, encode

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING = 7


def frame(name: str, payload: Json, kind: str = "event") -> bytes:
    """One message. `kind` is `event` or `exception`."""
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(_header(key.encode(), value.encode()) for key, value in fields.items())
    body = encode(payload)
    # The total length counts the two lengths and the two checksums, of four bytes each.
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    return _with_checksum(_with_checksum(prelude) + headers + body)


def _header(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING, len(value)) + value


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
