"""Counts the soak's calls across processes, with no lock that a killed one could leave held."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Progress:
    counts: Any
    slot: int
    total: int
    stopping: Any

    def take(self):
        """Whether there is another call to make."""
        if self.stopping.value or sum(self.counts) >= self.total:
            return False
        self.counts[self.slot] += 1
        return True
