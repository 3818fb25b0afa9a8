"""Keeps settlements on disk while the store is away, so that they outlast their worker.

Delivering a settlement twice changes nothing, so any process may deliver any file.
"""

import hashlib
import json
import logging
import threading
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from random import sample

from resilience.core.records import new_id
from resilience.store.base import FORMAT_VERSION
from resilience.store.leases import Leases
from resilience.store.tickets import Backlog

log = logging.getLogger("resilience")

PER_FILE = 1000
MAX_FILES = 1000
MAX_IN_MEMORY = 100_000
_LOOKS = 10
_WORKERS_KNOWN_FOR = 7 * 86400


class Spool:
    def __init__(self, state_folder: Path, place: str, leases: Leases) -> None:
        name = hashlib.sha256(place.encode(errors="surrogatepass")).hexdigest()[:24]
        self._folder = state_folder / f"waiting-{FORMAT_VERSION}" / name
        self._leases = leases
        self._lock = threading.RLock()
        self._kept: Backlog | None = None
        self._failed_at: float | None = None

    def files(self) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if path.suffix == ".json"]
        except OSError:
            return []

    def keep(self) -> None:
        """Write down all that is owed. Full files leave memory."""
        leases = self._leases
        # A long queue is dear to write, and a disk that was just full still is.
        if len(leases.unsent) > PER_FILE and time.monotonic() - (self._failed_at or -inf) < 5:
            return
        with self._lock:
            backlog = leases.backlog()
            # The others need their worker, should the store turn out to have lost their leases.
            orphans = [entry for entry in backlog.entries if entry.is_orphan]
            try:
                while len(orphans) >= PER_FILE:
                    if len(self.files()) >= MAX_FILES:
                        raise OSError(f"it holds {MAX_FILES:,} files already")
                    batch, orphans = orphans[:PER_FILE], orphans[PER_FILE:]
                    self._write(new_id(), backlog._replace(entries=batch))
                    leases.forget({entry.id for entry in batch})
                backlog = leases.backlog()
                if backlog.entries and backlog != self._kept:
                    self._write(leases.worker, backlog)
                    self._kept = backlog
            except OSError as error:
                leases.forget({entry.id for entry in orphans[:-MAX_IN_MEMORY]})
                self._complain(error)

    def replay(self) -> None:
        """Deliver the files of this host's workers, living or gone."""
        with self._lock:
            if self._kept is not None and not self._leases.owes:
                self._kept = None
                with suppress(OSError):
                    (self._folder / f"{self._leases.worker}.json").unlink()
            # A file that another has taken may not be delivered yet, so look for its new name.
            for _ in range(_LOOKS):
                files = self.files()
                # Shuffled, so that workers share the work.
                if sum(map(self._take, sample(files, len(files)))) == len(files):
                    break

    def _take(self, path: Path) -> bool:
        try:
            # Renamed first, as a living worker may replace its file with a longer one.
            self._deliver(path.rename(self._folder / f"{new_id()}.json"))
        except OSError:
            return False
        return True

    def _deliver(self, path: Path) -> None:
        try:
            backlog = Backlog.read(json.loads(path.read_text()))
        except (ValueError, TypeError):
            log.error("The spend in %s cannot be read.", path.rename(path.with_suffix(".damaged")))
            return
        if time.time() - path.stat().st_mtime > _WORKERS_KNOWN_FOR:
            backlog = backlog._replace(scripts=0)  # That the store has forgotten it means nothing.
        self._leases.replay(backlog)
        path.unlink(missing_ok=True)

    def _write(self, name: str, backlog: Backlog) -> None:
        self._folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / f"{self._leases.worker}.draft"
        draft.write_text(json.dumps(backlog))
        draft.replace(self._folder / f"{name}.json")

    def _complain(self, error: OSError) -> None:
        before, self._failed_at = self._failed_at, time.monotonic()
        if before is None:
            log.error(
                "Spend that waits for the store cannot be kept in %s: %s. The latest %s "
                "settlements stay in memory, and are lost if this process ends first. Set "
                "XDG_STATE_HOME to a folder with room.",
                *(self._folder, error, f"{MAX_IN_MEMORY:,}"),
            )
