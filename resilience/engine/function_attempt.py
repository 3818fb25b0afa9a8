"""An attempt that is a user's function, inside which requests may be seen or usage reported."""

import logging
from collections.abc import Callable
from math import inf
from types import AsyncGeneratorType, CoroutineType
from typing import TYPE_CHECKING, Any

from budgets.money import from_attos
from budgets.prices import bare_name
from budgets.usage import Usage
from resilience.core.call import Call
from resilience.core.failure import Failure
from resilience.core.format import Reading, StreamReader
from resilience.core.records import AttemptRecord
from resilience.core.route import Route
from resilience.core.scope import active_scope, current_scope, restore_scope
from resilience.core.stream import Stream
from resilience.core.watch import Watch
from resilience.engine.attempt import Attempt
from resilience.engine.generators import FunctionStream, Steps

if TYPE_CHECKING:
    from resilience.engine.pipeline import Pipeline

log = logging.getLogger("resilience")

_BACKSTOP = 0.05
"""A function is cancelled this long after the deadline, so that its request's limit acts first."""
_MAX_SEEN = 1024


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
        self.advised = False


class FunctionAttempt(Attempt):
    saw_requests = False
    """Those requests are the attempts, and the function is charged only for what else it used."""

    def __init__(self, pipeline: "Pipeline", call: Call) -> None:
        super().__init__(pipeline, call)
        assert isinstance(call.route, UserCode)
        self._function = call.route
        self.reported: list[Reading] = []
        self._seen: list[AttemptRecord] = []
        self.watched = self._in_scope
        outer = current_scope()
        # A helper with no model of its own is part of the attempt that calls it.
        host = call.outer if call.outer and call.outer.call.model and not call.model else self
        if host is not self:
            self.saw_requests = call.progress.superseded = True
        self._scope = outer.replace(
            setups=pipeline.setups,
            labels=call.labels,
            attempt=host,
            estimate=call.estimate,
        )

    async def _in_scope(self, watch: Watch, function: Callable[[Any], Any], argument: Any) -> Any:
        token = active_scope.set(self._scope)
        try:
            return await self.call.port.watched(watch, function, argument)
        finally:
            # A generator may be in the middle of a `context` block of its own.
            self._scope = active_scope.get() or self._scope
            restore_scope(token)

    def enclose(self, inner: Call) -> None:
        """A request, or another decorated function, is starting inside this one."""
        if not self.saw_requests:
            self.timing.leave_to_requests(
                self.call.deadline + _BACKSTOP if self.call.model else inf
            )
        self.saw_requests = self.call.progress.superseded = True
        if self.call.model and len(self._function.seen_models) < _MAX_SEEN and self._is_for(inner):
            self._function.seen_models.add(self.call.model)

    def hand_over(self, inner: Call) -> bool:
        """Give up this attempt's hold and slots to a request in it. False if it keeps them."""
        if not self._is_for(inner):
            return not self.permit.tickets
        self.permit.give_back()
        return True

    def _is_for(self, inner: Call) -> bool:
        # An embedding on the way to the model's own request must not take its hold.
        return not inner.route.format.embedding or _same(inner.model, self.call.model)

    def saw(self, attempt: AttemptRecord) -> None:
        if attempt.usage is not None:
            self._seen.append(attempt)
            del self._seen[:-_MAX_SEEN]
            if attempt.succeeded and self.call.share != inf:
                self.call.share = inf  # The model has answered, so it is not hung.
        if self.call.outer is not None:
            self.call.outer.saw(attempt)

    async def _get_permit(self) -> None:
        call, permit = self.call, self.permit
        if not call.model or call.model in self._function.seen_models:
            return
        counted = call.progress.admitted_models
        await permit.get()
        self._uncounted, call.progress.admitted_models = call.progress.admitted_models, counted

    def _list(self) -> None:
        """It is listed at its end, if by then no request has taken its place."""

    def _stream(self, reply: Any, source: Any) -> Stream:
        reader = self.call.route.format.reader(self.call.request)
        return FunctionStream(self, Steps(reply, source), reader)

    def _source(self, reply: Any) -> Any:
        if not self.call.port.is_async and type(reply) in (CoroutineType, AsyncGeneratorType):
            self.saw_requests = self.call.progress.superseded = True  # Nothing has run yet.
            return None
        source = super()._source(reply)
        # A request's own stream, handed on, needs no second wrapper.
        return None if self.saw_requests and hasattr(reply, "record") else source

    def _finish(self, reading: Reading, reply: Any) -> BaseException | None:
        own = self._own_reading(reading)
        if own is None:
            self._stand_aside()
            return None
        return super()._finish(own, reply)

    def _fail(self, error: BaseException, failure: Failure) -> BaseException:
        if self.saw_requests and not self.call.model:
            self.call.progress.given_up = error  # A retry repeats a request, not what is around it.
        own = self._own_reading(failure.reading or Reading(), failed=True)
        if own is None:
            self.call.note_failure(self.record, error, failure)
            self._stand_aside()
            return error
        if own.usage is not None:
            failure.reading = own
        elif not self.call.model:
            failure.maybe_billed = False
        return super()._fail(error, failure)

    def _end_stream(
        self, reader: StreamReader, chunks: int, raised: BaseException | None, closed: bool
    ) -> BaseException | None:
        if not (self.reported or self.saw_requests) and self.permit.tickets:
            return super()._end_stream(reader, chunks, raised, closed)
        if raised is None:
            return self._finish(reader, None)
        return self._fail(*self.timing.understand(raised))

    def _own_reading(self, result: Reading, failed: bool = False) -> Reading | None:
        """What the function used beyond the requests that we saw. None if they are all of it."""
        if result.usage and self.permit.tickets and not (self.reported or self._seen):
            return result
        readings = self.reported or [result]
        unseen = [each for each in readings if each.usage and not self._was_seen(each)]
        if not unseen:
            expected = not self.permit.tickets and bool(self.call.model) and not failed
            return (
                None if self.saw_requests or expected else Reading(output_bytes=result.output_bytes)
            )
        self._function.seen_models.discard(self.call.model)
        own = unseen[-1]
        if len(unseen) > 1:
            own = self._summed(unseen)
        if not self.call.model and own.model:
            self._function.reported_model = own.model
            self.record.model = self.call.record.model = own.model
        return own

    def _was_seen(self, reading: Reading) -> bool:
        if not self._seen:
            return False
        names = {name for each in self._seen for name in (each.model, each.response_model) if name}
        if reading.model and not any(_same(reading.model, name) for name in names):
            return False
        # A result that a framework built from those requests may count them in a way of its own.
        if not self.reported:
            return True
        used = [each.usage for each in self._seen if each.usage]
        return _counts(reading.usage) in map(_counts, (*used, sum(used, Usage())))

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
        if not self._function.advised and complete:
            self._function.advised = True
            log.warning(_ADVICE[bool(self.call.model)], self._function.name)
        if self.permit.hold is None:
            return self.call.estimate if isinstance(self.call.estimate, Usage) else Usage()
        return super()._likely_usage(reading, chunks, complete=complete)

    def _settle(self, outcome: str, pause: float = 0.0, reason: str = "-") -> None:
        call, usage = self.call, self.record.usage
        call.record.attempts.append(self.record)
        if self.permit.tickets:
            call.progress.admitted_models = self._uncounted
        elif usage is not None and usage != Usage():
            self.permit.assume(self.record.model or "unknown")
        super()._settle(outcome, pause, reason)


def _counts(usage: Usage | None) -> tuple[int, int] | None:
    return None if usage is None else (usage.input_tokens, usage.output_tokens)


def _same(model: str, other: str) -> bool:
    return bare_name(model) == bare_name(other)


_ADVICE = {
    False: (
        "No LLM request was seen inside %s, so it gets retries and timeouts, but no budget, rate "
        "limit, breaker or fallback. Give it a `model` parameter or use @stack(model=...), and "
        "return the provider's reply or pass it to report_usage()."
    ),
    True: (
        "%s gave no usage, so its cost is an estimate. Return the provider's reply, or pass it to "
        "report_usage()."
    ),
}
