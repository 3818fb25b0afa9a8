"""The limits that each contender is given."""

from typing import NamedTuple

from tests.bench.workload import SPARE


class Limits(NamedTuple):
    rpm: int = 10_000_000
    tpm: int = 100_000_000_000
    daily: float = 100_000
    errors: int = 5
    cooldown: float = 30
    redis_timeout: float = 5
    """For the rivals. Ours keeps its default, 0.25 s."""
    fallbacks: tuple[str, ...] = (SPARE,)


ROOMY = Limits()
"""Checked on every call, and never reached."""
