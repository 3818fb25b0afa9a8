"""Gauges of what the whole fleet shares, read from the store when Prometheus asks."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from prometheus_client.core import GaugeMetricFamily

from resilience.core.errors import StoreUnavailableError
from resilience.core.process import renew_after_fork
from resilience.telemetry.metrics.labels import printable

if TYPE_CHECKING:
    from resilience.telemetry.hub import Telemetry

log = logging.getLogger("resilience")

STORE_PATIENCE = 3.0
"""Seconds that a scrape waits for the stores. Prometheus gives up after 10."""

_STATES = {"closed": 0, "half-open": 1, "open": 2}
_BUDGET = ("period", "unit", "enforcement", "scope")
_AMOUNTS = {
    "limit": "A budget's limit, in its unit.",
    "spent": "What a budget has spent in this period.",
    "held": "What a budget holds for attempts in flight.",
    "unconfirmed": "What attempts with an unknown outcome may yet cost.",
    "remaining": "What a budget has left for further calls.",
}
_GAUGES = {
    "store_up": ("Whether the store answered this scrape.", ()),
    "breaker_state": ("0 closed, 1 half-open, 2 open.", ("model", "endpoint")),
    "model_paused": ("A credential is paused for the model.", ("model", "endpoint", "cause")),
    **{f"budget_{name}": (description, _BUDGET) for name, description in _AMOUNTS.items()},
}

Values = dict[tuple[str, ...], float]
"""By a gauge's name and then its labels' values, the namespace first."""


def empty_gauges() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"resilience_{name}", description, labels=("namespace", *labels))
        for name, (description, labels) in _GAUGES.items()
    }


class Fleet:
    """Reads each store on a thread, so that one which hangs holds up no scrape."""

    def __init__(self, top: int = 0) -> None:
        if type(top) is not int or top < 0:
            raise ValueError(f"top must be a whole number, 0 or more, not {top!r}.")
        self._top = top
        renew_after_fork(self)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[str, _Reading] = {}

    def gauges(self, hubs: Sequence["Telemetry"]) -> Iterator[GaugeMetricFamily]:
        """Where stacks would give the same series, the last one's stands."""
        places: dict[str, list[Telemetry]] = {}
        for hub in hubs:
            place = hub.namespace.place
            places[place] = [*places.pop(place, ()), hub]
        deadline = monotonic() + STORE_PATIENCE
        with self._lock:
            self._readings = {k: v for k, v in self._readings.items() if v.is_alive()}
            for place in places.keys() - self._readings.keys():
                self._readings[place] = _Reading(places[place], self._top)
            readings = [self._readings[place] for place in places]
        values: Values = {}
        for reading in readings:
            if reading.is_alive():
                reading.join(deadline - monotonic())
            read, up = reading.values, ("store_up", reading.namespace)
            values |= read or {}
            values[up] = 0 if read is None else values.get(up, 1)
        gauges = empty_gauges()
        for (name, *labels), value in values.items():
            gauges[name].add_metric(labels, value)
        yield from gauges.values()


class _Reading(threading.Thread):
    """Of one namespace of one store."""

    values: Values | None = None

    def __init__(self, hubs: list["Telemetry"], top: int) -> None:
        super().__init__(target=self._read, args=(hubs, top), name="resilience-scrape", daemon=True)
        self.namespace = hubs[0].tally.label
        try:
            self.start()
        except RuntimeError:  # Some Pythons start no thread at exit, when a job pushes its metrics.
            self.run()

    def _read(self, hubs: list["Telemetry"], top: int) -> None:
        with suppress(StoreUnavailableError):
            values = _breakers(hubs[-1])
            for hub in hubs:
                values |= _budgets(hub, top)
            self.values = values


def _breakers(hub: "Telemetry") -> Values:
    """Breakers that are kept per tenant share their model's series, which shows the worst."""
    tally = hub.tally
    values: Values = {}
    # If there are more than the labels have room for, those that matter get it.
    for each in sorted(hub.breakers.status(), key=lambda b: (-_STATES[b.state], -b.calls)):
        endpoint = tally.bounded("endpoint", each.endpoint or "")
        labels = (tally.label, tally.bounded("model", each.model), endpoint)
        if each.cause in (None, "failures", "manual"):
            values.setdefault(("breaker_state", *labels), _STATES[each.state])
        else:
            values["model_paused", *labels, str(each.cause)] = 1
    return values


def _budgets(hub: "Telemetry", top: int) -> Values:
    try:
        entries = hub.budgets.overview(top)
    except StoreUnavailableError:
        raise
    except Exception as error:  # A limit may be the user's own function.
        log.warning("Reading the budgets for a scrape raised %s.", type(error).__name__)
        return {}
    values: Values = {}
    # Of two budgets with the same labels, the one with less left is written last.
    for entry in sorted(entries, key=lambda e: (e.remaining is None, e.remaining), reverse=True):
        scope = printable(",".join(f"{k}={v}" for k, v in sorted(entry.scope.items())))
        labels = (hub.tally.label, entry.period, entry.unit, entry.enforcement, scope)
        for name in _AMOUNTS:
            if (amount := getattr(entry, name)) is not None:
                values[f"budget_{name}", *labels] = float(amount)
    return values
