"""Brings a store that has come back empty or stale up to what this worker knows."""

from resilience.core.errors import StoreUnavailableError
from resilience.core.port import BLOCKING, drive
from resilience.store.base import Argument
from resilience.store.leases import RESTORING, Leases
from resilience.store.memory import RESTORE
from resilience.store.namespace import Namespace
from resilience.store.tickets import BATCH, VOID


def restore(namespace: Namespace, leases: Leases) -> bool:
    """False if there was no need. Until it ends, the store runs none of the worker's scripts."""
    try:
        drive(leases.exchange(BLOCKING, (), again=False))
    except StoreUnavailableError as error:
        if not getattr(error, "forgotten", False):
            raise
    else:
        leases.forgotten = False
        return False

    in_flight, owed = leases.lose_track()
    # A stale store may hold leases that we have settled since. Their cost is in our totals.
    known = owed | {ticket.id for ticket in in_flight}
    settled = [n for n in namespace.execute(RESTORE, "leases", leases.worker) if n not in known]
    for first in range(0, max(len(settled), len(in_flight), 1), BATCH):
        voids = settled[first : first + BATCH]
        args: list[Argument] = [leases.worker, 0, leases.term_ms, RESTORING, len(voids)]
        for number in voids:
            args += number, VOID, ""
        for ticket in in_flight[first : first + BATCH]:
            args += ticket.id, "", ticket.as_orphan()
        drive(namespace.run(BLOCKING, leases.script, args))
    raised = leases.memory.restore()
    namespace.execute(RESTORE, "finish", leases.worker, leases.scripts)
    leases.forgotten = False
    namespace.tell("store_restored", ledgers=raised)
    return True
