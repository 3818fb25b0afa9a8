"""An attempt that is a user's function, inside which requests may be seen or usage reported."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import inf
from types import AsyncGeneratorType, CoroutineType
from typing import TYPE_CHECKING, Any

from budgets.money import from_attos
from budgets.usage import Usage
from resilience.core.call import Call
from resilience.core.errors import BudgetExceededError, UnknownPriceError
from resilience.core.failure import Failure, causes
from resilience.core.format import Reading, StreamReader
from resilience.core.records import AttemptRecord, CallRecord
from resilience.core.route import Route
from resilience.core.scope import active_scope, current_scope, restore_scope
from resilience.core.stream import Stream
from resilience.core.watch import Watch
from resilience.engine.attempt import Attempt
from resilience.engine.generators import FunctionStream, Steps
from resilience.engine.managers import sends_on_entry
from resilience.engine.seen import Seen, same_model, was_charged

if TYPE_CHECKING:
    from resilience.engine.pipeline import Pipeline

log = logging.getLogger("resilience")

_BACKSTOP = 0.05
"""A function is cancelled this long after the deadline, so that its request's limit acts first."""
_MAX_LEARNT = 1024


class UserCode(Route):
    """What has been learnt about a decorated function."""

    user_code = True
    endpoint = "function"

    def __init__(self, name: str) -> None:
        self.name = name
        self.seen_models: set[str] = set()
        """Models for which it makes requests that we see. Those pass the gates, so it need not."""
        self.reported_model = ""
        """The model of the usage that it last reported, if it names none itself."""
        self.reported_cost: Usage | None = None
        """The cost that it last stated, which is held for it if it has no model to be priced by."""
        self.advised = False


class FunctionAttempt(Attempt):
    saw_requests = False
    replaced = False
    """Requests inside it are the attempts, and it is charged only for what else it reports."""
    _asked_another = False
    _seen: Seen | None = None

    def __init__(self, pipeline: "Pipeline", call: Call) -> None:
        super().__init__(pipeline, call)
        assert isinstance(call.route, UserCode)
        self._function = call.route
        self.reported: list[Reading] = []
        outer = current_scope()
        self._scope = outer.replace(
            setups=pipeline.setups, labels=call.labels, estimate=call.estimate, attempt=call.outer
        )
        # A helper with no model of its own is part of the attempt that calls it.
        self._hosts = bool(call.model or not (call.outer and call.outer.call.model))
        if not self._hosts:
            self.replaced = call.progress.superseded = True

    async def watched(self, watch: Watch, function: Callable[[Any], Any], argument: Any) -> Any:
        given = self._scope.replace(attempt=self) if self._hosts else self._scope
        token = active_scope.set(given)
        try:
            return await self.call.port.watched(watch, function, argument)
        finally:
            # A generator may be in the middle of a `context` block of its own.
            if (left := active_scope.get()) is not given and left is not None:
                self._scope = left.replace(attempt=self._scope.attempt)
            restore_scope(token)

    def enclose(self, inner: Call) -> bool:
        """A request or decorated function is starting inside. True if it is this very attempt."""
        call = self.call
        if not self.saw_requests:
            self.timing.leave_to_requests(call.deadline + _BACKSTOP if call.model else inf)
        self.saw_requests = call.progress.superseded = True
        if not call.model:
            self.replaced = True
            return False
        if not (same_model(inner.model, call.model) or same_model(inner.model, call.record.model)):
            self._asked_another |= not inner.route.format.embedding
            return False
        self.replaced = True
        if len(self._function.seen_models) < _MAX_LEARNT:
            self._function.seen_models.add(call.model)
        return True

    def hand_over(self, inner: Call) -> bool:
        """Give up this attempt's hold and slots to its own request. False if it keeps them."""
        if inner.record is self.call.record:
            self.permit.give_back()
        return not self.permit.tickets

    def saw(self, attempt: AttemptRecord) -> None:
        if attempt.usage is not None:
            self._seen = self._seen or Seen()
            self._seen.append(attempt)
            if attempt.succeeded:
                self.call.share = inf  # A model has answered, so the function is not hung.
                self.call.progress.admitted_models = ()  # Its next request is another call.
        if self.call.outer is not None:
            self.call.outer.saw(attempt)

    async def _get_permit(self) -> None:
        call = self.call
        if not call.model or call.model in self._function.seen_models:
            return
        counted = call.progress.admitted_models
        try:
            await self.permit.get()
        except (BudgetExceededError, UnknownPriceError) as refusal:
            if call.estimate is None:
                refusal.add_note(_SAY_WHAT_IT_TAKES % self._function.name)
            raise
        self._uncounted, call.progress.admitted_models = call.progress.admitted_models, counted

    def _list(self) -> None:
        """It is listed at its end, if by then no request has taken its place."""

    def _stream(self, reply: Any, source: Any) -> Stream:
        reader = self.call.route.format.reader(self.call.request)
        return FunctionStream(self, Steps(reply, source), reader)

    def _source(self, reply: Any) -> Any:
        later = not self.call.port.is_async and type(reply) in (CoroutineType, AsyncGeneratorType)
        if later or sends_on_entry(type(reply)):
            self.replaced = self.call.progress.superseded = True  # Nothing has run yet.
            return None
        source = super()._source(reply)
        # A request's own stream, handed on, needs no second wrapper.
        if source is not None and isinstance(getattr(reply, "record", None), CallRecord):
            self.replaced = self.call.progress.superseded = True
            return None
        return source

    def _finish(self, reading: Reading, reply: Any) -> BaseException | None:
        if reading.usage is not None and was_charged(reply):
            self.replaced = self.call.progress.superseded = True
            reading = Reading()
        own = self._own_reading(reading)
        if own is None:
            self._stand_aside()
            return None
        self._function.seen_models.discard(self.call.model)
        return super()._finish(own, reply)

    def _fail(self, error: BaseException, failure: Failure) -> BaseException:
        call, progress = self.call, self.call.progress
        requests_failed = False
        for cause in causes(error):
            if cause is progress.error and progress.failure is not None and self.replaced:
                failure = replace(progress.failure, reading=None)  # though the function renamed it
            elif sent := self._sent_by_another_call(cause):
                requests_failed, progress.given_up = True, error
                progress.tried_inside |= sent
        if self.saw_requests and not call.model:
            progress.given_up = error  # A retry repeats a request, not what is around it.
        own = self._own_reading(failure.reading or Reading())
        if own is None or (requests_failed and own.usage is None):
            progress.superseded = True
            call.note_failure(self.record, error, failure)
            self._stand_aside()
            return error
        if own.usage is not None:
            failure.reading = own
        elif not call.model:
            failure.maybe_billed = False
        return super()._fail(error, failure)

    def _sent_by_another_call(self, error: BaseException) -> frozenset[str]:
        """The models that a call inside, perhaps on another thread, tried before it gave up."""
        record = getattr(error, "record", None)
        if not isinstance(record, CallRecord) or record.started < self.record.started:
            return frozenset()
        seen = self.saw_requests
        return frozenset(
            a.model for a in record.attempts if seen or a.endpoint != UserCode.endpoint
        )

    def _end_stream(
        self, reader: StreamReader, chunks: int, raised: BaseException | None, closed: bool
    ) -> BaseException | None:
        if not (self.reported or self.saw_requests) and self.permit.tickets:
            return super()._end_stream(reader, chunks, raised, closed)
        if raised is None:
            return self._finish(reader, None)
        return self._fail(*self.timing.understand(raised))

    def _own_reading(self, result: Reading) -> Reading | None:
        """What the function used beyond the requests that we saw. None if they are all of it."""
        seen, call = self._seen, self.call
        if self.reported:
            unseen = [each for each in self.reported if each.usage]
            unseen = seen.apart_from(unseen) if seen else unseen
        else:
            # A result that a framework built from those requests may count them in its own way.
            unseen = (
                [result] if result.usage and not (seen and seen.has_model(result.model)) else []
            )
        if not unseen:
            # Its `model` may be a name that its body translates, so any reply could be its own.
            if not self.replaced and self._asked_another and not (result.usage or self.reported):
                self._advise(_OTHER_MODEL)
            accounted = self.replaced or self._asked_another or (seen and self.reported)
            return None if accounted else Reading(output_bytes=result.output_bytes)
        own = unseen[0] if len(unseen) == 1 else self._summed(unseen)
        if not call.model:
            self._function.reported_model = self.record.model = own.model or "unknown"
            call.record.model = self.record.model
        if self.record.model == "unknown" and own.usage and own.usage.cost is not None:
            self._function.reported_cost = own.usage
        return own

    def _summed(self, readings: list[Reading]) -> Reading:
        """Each is priced by itself, since they may differ in model and tier."""
        total, costs = Usage(), []
        for reading in readings:
            assert reading.usage is not None
            total += reading.usage
            costs.append(self._cost(reading.usage, reading.model))
        if all(costs):
            total.cost = from_attos(sum(sum(cost or ()) for cost in costs))
        last = readings[-1]
        return Reading(total, last.model, last.finish_reason, last.tool_calls, last.request_id)

    def _stand_aside(self) -> None:
        self.ended = True
        self.permit.give_back()

    def _likely_usage(self, reading: Reading, chunks: int, *, complete: bool) -> Usage:
        if complete:
            self._advise(_NO_USAGE if self.call.model else _NO_REQUEST)
        if self.permit.hold is None:
            if not self.call.model:
                return self.call.estimate if isinstance(self.call.estimate, Usage) else Usage()
            self.permit.size(self.call.route.provider)
        return super()._likely_usage(reading, chunks, complete=complete)

    def _advise(self, advice: str) -> None:
        if not self._function.advised:
            self._function.advised = True
            log.warning(advice, self._function.name)

    def _settle(self, outcome: str, pause: float = 0.0, reason: str = "-") -> None:
        call, usage = self.call, self.record.usage
        call.record.attempts.append(self.record)
        if self.permit.tickets:
            call.progress.admitted_models = self._uncounted
        elif usage is not None and usage != Usage():
            self.permit.assume(self.record.model or "unknown")
        super()._settle(outcome, pause, reason)


_SAY_WHAT_IT_TAKES = (
    "The stack cannot see into %s before it runs. Say what one call takes at most with "
    "@stack(estimate=Usage(...)), or use a wrapped client in place of the decorator."
)
_NO_REQUEST = (
    "No LLM request was seen inside %s, so it gets retries and timeouts, but no budget, rate "
    "limit, breaker or fallback. Give it a `model` parameter or use @stack(model=...), and "
    "return the provider's reply or pass it to report_usage()."
)
_NO_USAGE = (
    "%s gave no usage, so its cost is an estimate. Return the provider's reply, or pass it to "
    "report_usage()."
)
_OTHER_MODEL = (
    "%s was charged only for its requests to other models. If it also calls its own `model` "
    "through a client that the stack does not know, pass that reply to report_usage()."
)
