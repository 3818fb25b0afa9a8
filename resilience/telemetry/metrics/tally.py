"""Sums records in plain numbers, and only now and then hands the sums to prometheus-client."""

from collections import defaultdict
from collections.abc import Sequence

from prometheus_client import Counter

from budgets.money import DOLLAR
from resilience.core.events import Notice
from resilience.core.records import AttemptRecord, CallRecord
from resilience.telemetry.metrics import instruments as the
from resilience.telemetry.metrics.instruments import Timings, lock, shared_folder
from resilience.telemetry.metrics.labels import OTHER, bounded, printable

_PUBLISH_AFTER = 2_000


class _Calls:
    """Of one model that was asked for."""

    def __init__(self, namespace: str, model: str) -> None:
        self.model = model
        self.statuses = {"success": 0, "error": 0, "timeout": 0}
        self.durations = Timings(the.CALL_DURATION, namespace, model)
        self.first_tokens = Timings(the.FIRST_TOKEN, namespace, model)
        # Series begin at 0, since Prometheus sees no increase in one that is born at 1.
        self._series = {each: the.CALLS.labels(namespace, model, each) for each in self.statuses}
        for counter in (the.RETRIES, the.UNKNOWN_COST, the.CACHE_HITS):
            counter.labels(namespace, model)

    def publish(self) -> None:
        if self.durations:
            for status, count in self.statuses.items():
                if count:
                    self._series[status].inc(count)
                    self.statuses[status] = 0
            self.durations.publish()
            self.first_tokens.publish()


class _Attempts:
    """Of one model at one provider."""

    def __init__(self, namespace: str, model: str, provider: str) -> None:
        self.model, self.provider = model, provider
        labels = (namespace, model, provider)
        self.succeeded = self.input = self.output = self.cached = self.attos = 0
        self.durations = Timings(the.ATTEMPT_DURATION, *labels)
        self.waits = Timings(the.RATE_LIMIT_WAIT, namespace, model)
        self._series = (
            the.ATTEMPTS.labels(*labels, "success"),
            the.TOKENS.labels(*labels, "input"),
            the.TOKENS.labels(*labels, "output"),
            the.CACHED_TOKENS.labels(*labels),
            the.COST.labels(*labels),
        )

    def publish(self) -> None:
        if self.durations:
            sums = (self.succeeded, self.input, self.output, self.cached, self.attos / DOLLAR)
            self.succeeded = self.input = self.output = self.cached = self.attos = 0
            for series, amount in zip(self._series, sums, strict=True):
                if amount:
                    series.inc(amount)
            self.durations.publish()
        self.waits.publish()


class Tally:
    """One namespace's figures. It outlives its stacks, as counters must."""

    def __init__(self, namespace: str, limit: int) -> None:
        self.namespace, self.limit = namespace, limit
        self.label = printable(namespace)
        self._calls: dict[str, _Calls] = {}
        self._attempts: dict[tuple[str, str], _Attempts] = {}
        self._rare: defaultdict[tuple[Counter, tuple[str, ...]], int] = defaultdict(int)
        self._unpublished = 0
        self._count(the.DEGRADED, by=0)
        self._count(the.SINK_ERRORS, by=0)
        for queue in ("stream", "sink", "history", "alerts"):
            self._count(the.DROPPED, queue, by=0)

    def bounded(self, label: str, value: str) -> str:
        return bounded(self.namespace, label, value, self.limit)

    def add(self, items: Sequence[object]) -> None:
        with lock:
            for item in items:
                if type(item) is CallRecord:
                    self._add_call(item)
                elif type(item) is Notice:
                    self._count(the.NOTICES, item.kind)
            self._added(len(items))

    def dropped(self, queue: str, count: int) -> None:
        with lock:
            self._count(the.DROPPED, queue, by=count)
            self._added(1)

    def sink_failed(self) -> None:
        with lock:
            self._count(the.SINK_ERRORS)
            self._added(1)

    def publish(self) -> None:
        with lock:
            for calls in self._calls.values():
                calls.publish()
            for attempts in self._attempts.values():
                attempts.publish()
            while self._rare:
                (counter, labels), count = self._rare.popitem()
                counter.labels(self.label, *labels).inc(count)
            self._unpublished = 0

    def _added(self, count: int) -> None:
        self._unpublished += count
        # Another worker may answer the scrape, and sees only what has been published.
        if self._unpublished >= _PUBLISH_AFTER or shared_folder() is not None:
            self.publish()

    def _count(self, counter: Counter, *labels: str, by: int = 1) -> None:
        self._rare[counter, labels] += by

    def _add_call(self, call: CallRecord) -> None:
        calls = self._calls.get(call.model) or self._new_calls(call.model)
        calls.statuses[call.status] += 1
        calls.durations.append(call.duration_ms)
        if call.time_to_first_token_ms is not None:
            calls.first_tokens.append(call.time_to_first_token_ms)
        if call.cache_hit:
            self._count(the.CACHE_HITS, calls.model)
        elif call.used_fallback and call.status == "success":
            answered = self.bounded("model", call.chosen_model or "")
            self._count(the.FALLBACKS, calls.model, answered, call.fallback_reason or OTHER)

        failed: AttemptRecord | None = None
        unknown = degraded = False
        for attempt in call.attempts:
            key = (attempt.model, attempt.provider)
            sums = self._attempts.get(key) or self._new_attempts(*key)
            if attempt.rate_limit_wait_ms:
                sums.waits.append(attempt.rate_limit_wait_ms)
            if attempt.short_circuited_by is not None:
                self._count(the.REFUSALS, sums.model, attempt.short_circuited_by)
                continue
            sums.durations.append(attempt.duration_ms)
            if failed and (failed.model, failed.endpoint) == (attempt.model, attempt.endpoint):
                self._count(the.RETRIES, sums.model)
            if attempt.error_class is None:
                sums.succeeded += 1
                failed = None
            else:
                self._count(the.ATTEMPTS, sums.model, sums.provider, attempt.error_kind or OTHER)
                failed = attempt
            if (usage := attempt.usage) is not None:
                sums.input += usage.input_tokens
                sums.output += usage.output_tokens
                sums.cached += usage.cached_tokens
            if (cost := attempt.cost_attos) is None:
                unknown = True
            else:
                sums.attos += cost[0] + cost[1]
            if attempt.degraded:
                degraded = True
        if unknown:
            self._count(the.UNKNOWN_COST, calls.model)
        if degraded:
            self._count(the.DEGRADED)

    def _new_calls(self, model: str) -> _Calls:
        model = self.bounded("model", model)
        if model not in self._calls:
            self._calls[model] = _Calls(self.label, model)
        return self._calls[model]

    def _new_attempts(self, model: str, provider: str) -> _Attempts:
        key = (self.bounded("model", model), self.bounded("provider", provider))
        if key not in self._attempts:
            self._attempts[key] = _Attempts(self.label, *key)
        return self._attempts[key]


_tallies: dict[tuple[str, int], Tally] = {}


def tally_for(namespace: str, limit: int) -> Tally:
    with lock:
        if (namespace, limit) not in _tallies:
            _tallies[namespace, limit] = Tally(namespace, limit)
        return _tallies[namespace, limit]


def publish_all() -> None:
    with lock:
        for tally in _tallies.values():
            tally.publish()
