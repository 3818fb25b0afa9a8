"""A stack's alerts: hands what happens to the couriers of the destinations that want it."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from budgets.options import OptionError
from resilience.core.events import Notice
from resilience.core.records import CallRecord
from resilience.store.namespace import Namespace
from resilience.telemetry.alerts import messages
from resilience.telemetry.alerts.callback import Callback
from resilience.telemetry.alerts.courier import Budgets, Courier, delivering
from resilience.telemetry.alerts.destination import DeliveryError, Destination

FLUSH_TIMEOUT = 10.0


class Outcome(NamedTuple):
    """What came of a test alert."""

    destination: str
    delivered: bool
    error: str | None = None


class Alerts:
    """Starts no thread, and leaves the store alone, until it is first handed something."""

    def __init__(
        self, namespace: Namespace, destinations: Iterable[Any], budgets: Budgets = list
    ) -> None:
        self._namespace = namespace.name
        self._couriers = [Courier(namespace, _destination(each), budgets) for each in destinations]

    @property
    def dropped(self) -> int:
        """Alerts that found this process's queues full."""
        return sum(courier.dropped for courier in self._couriers)

    def handle(self, items: Sequence[object]) -> None:
        """Take records and notices. Quick, and free of I/O."""
        notices = [each for each in items if isinstance(each, Notice)]
        for courier in self._couriers:
            destination = courier.destination
            wanted = [each for each in notices if each.kind in destination.events]
            alerts = [messages.of_own(each) for each in wanted if not each.shared]
            if destination.cost_above is not None or destination.duration_above is not None:
                calls = (each for each in items if isinstance(each, CallRecord))
                above = (messages.of_call(each, destination, self._namespace) for each in calls)
                alerts += filter(None, above)
            for alert in alerts:
                courier.add(alert)
            if alerts or wanted or not courier.started:
                courier.wake()

    def wait_briefly(self, began: float) -> None:
        if not delivering.get():
            for courier in self._couriers:
                courier.wait_briefly(began)

    def flush(self, timeout: float = FLUSH_TIMEOUT) -> None:
        """Wait until all that waits is delivered, by this worker or another, or for `timeout`."""
        if delivering.get():  # a callback that flushes would wait for itself
            return
        deadline = time.monotonic() + timeout
        threads = {}
        for courier in self._couriers:
            if not courier.started or courier.stalled:
                continue
            thread = threading.Thread(
                target=courier.drain, args=(deadline,), name="resilience-alerts-flush", daemon=True
            )
            try:
                thread.start()
                threads[courier] = thread
            except RuntimeError:
                # Python may start no thread at exit, so nothing renews the claim either.
                courier.drain(deadline, unrenewed=True)
        for courier, thread in threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if time.monotonic() >= deadline:
                courier.stalled = True

    def close(self) -> None:
        """End the threads. A later `handle` starts them again."""
        for courier in self._couriers:
            courier.close()

    def test(self) -> list[Outcome]:
        """Send one test alert to each destination, now, whatever its events. Needs no store."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self._try, (each.destination for each in self._couriers)))

    def _try(self, destination: Destination) -> Outcome:
        try:
            destination.send(messages.trial(self._namespace))
        except DeliveryError as error:
            return Outcome(destination.title, False, str(error))
        return Outcome(destination.title, True)


def _destination(given: Any) -> Destination:
    if isinstance(given, Destination):
        return given
    if callable(given) and not isinstance(given, type):
        return Callback(given)
    kind = "class" if isinstance(given, type) else type(given).__name__
    raise OptionError(f"alerts takes Slack(url), Webhook(url) and functions, not a {kind}.")
