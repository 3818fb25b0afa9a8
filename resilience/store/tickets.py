"""What a worker asks the store for, and what it owes the store."""

from typing import Any, NamedTuple, Self

from resilience.core.errors import StoreUnavailableError

BATCH = 64
"""The most admissions, and the most settlements, in one script: it then runs for a few ms."""

VOID = "void 0 0 0 0 0 0 - ".replace(" ", "\0")
"""The result of an attempt that never left."""


class Ticket:
    """A request for admission and, once it is admitted, the lease."""

    id = 0
    worker = ""
    verdict = "stale"
    admitted = False
    grant = 0
    raced = False
    """When it was refused, another request was still delivering settlements."""
    standby: "Ticket | None" = None
    """Its lease in local state, when the store was away."""
    orphan = False
    """The store may have no lease for it."""
    error: StoreUnavailableError | None = None
    """Why the request that it shared with others failed."""

    def __init__(self, plan: str, need: str) -> None:
        self.plan = plan
        self.need = need

    def as_orphan(self) -> str:
        return f"{self.grant} {self.need}\n{self.plan}"


class Owed(NamedTuple):
    id: int
    result: str
    as_orphan: str
    is_orphan: bool


class Backlog(NamedTuple):
    """A worker's undelivered settlements, in a form that another process can deliver."""

    worker: str
    fence: int
    scripts: int
    entries: list[Owed]

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        worker, fence, scripts, entries = fields
        return cls(worker, fence, scripts, [Owed(*entry) for entry in entries])
