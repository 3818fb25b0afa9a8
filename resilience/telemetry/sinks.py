"""Sinks that write events to a file or a log."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resilience.core.events import Event
from resilience.telemetry.own_events import snapshot

FORMAT_VERSION = 1


class JsonLinesSink:
    """Appends a line for each event to a file that many processes may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._append(b"")  # A path that cannot be written fails here, not in the background.

    def emit_batch(self, events: Sequence[Event]) -> None:
        lines = (json.dumps({"version": FORMAT_VERSION, **_json_ready(each)}) for each in events)
        self._append("".join(f"{line}\n" for line in lines).encode())

    def _append(self, lines: bytes) -> None:
        # One appending write is never interleaved with another's. Opening anew follows rotation.
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(lines)

    def __repr__(self) -> str:
        return f"JsonLinesSink({str(self.path)!r})"


class LoggingSink:
    """Logs a line for each event. The log record's `event` has all of it, for a JSON formatter."""

    def __init__(
        self, logger: logging.Logger | str = "resilience.events", *, level: int = logging.INFO
    ) -> None:
        if type(level) is not int:
            raise TypeError(f"level must be a number, such as logging.INFO, not {level!r}.")
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._level = level

    def emit(self, event: Event) -> None:
        level = self._level if event.status == "success" else max(self._level, logging.WARNING)
        if self._logger.isEnabledFor(level):
            self._logger.log(
                level,
                "%s %r: %s in %.0f ms, id %s, labels %r",
                *(event.kind, event.name, event.error_class or event.status, event.duration_ms),
                *(event.id, dict(event.labels)),
                extra={"event": _json_ready(event)},
            )


def _json_ready(event: Event) -> dict[str, Any]:
    values = event.to_dict()
    # Metadata is the user's, and may hold anything.
    values["metadata"] = event.metadata and snapshot(event.metadata)
    if event.kind == "notice":
        values["data"] = snapshot(event.data)
    return values
