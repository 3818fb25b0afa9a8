"""One attempt: admitted by the gates, sent within its time, and settled exactly once."""

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any

from budgets.prices import FREE
from budgets.usage import Usage
from resilience.core.call import Call
from resilience.core.errors import (
    BudgetExceededError,
    DeadlineExceededError,
    FailedReplyError,
)
from resilience.core.failure import Failure
from resilience.core.format import Reading, StreamReader
from resilience.core.process import may_work_in_background
from resilience.core.records import AttemptRecord
from resilience.core.stream import Stream
from resilience.core.watch import Watch
from resilience.engine.holds import nanos
from resilience.engine.permit import Permit
from resilience.engine.seen import note_charged
from resilience.engine.stream_ends import stream_problem
from resilience.engine.timing import Timing

if TYPE_CHECKING:
    from resilience.engine.pipeline import Pipeline

BYTES_PER_TOKEN = 3
PAUSE = 30.0
"""Seconds that a billing or key failure pauses a model, unless the provider says how long."""
LONGEST_PAUSE = 3600.0

_NOTHING = Usage()


class Attempt:
    ended = False
    _urgent = False
    """Other workers are waiting for this result, so it does not wait for a ride."""

    def __init__(self, pipeline: "Pipeline", call: Call) -> None:
        self.pipeline = pipeline
        self.call = call
        self.permit = Permit(pipeline, call)

    def watched(self, watch: Watch, function: Callable[[Any], Any], argument: Any) -> Any:
        return self.call.port.watched(watch, function, argument)

    async def run(self) -> Any:
        call, route = self.call, self.call.route
        await self._admit()
        try:
            reply = await self.watched(self.timing.arm(), route.send, self.permit.outgoing)
            source = self._source(reply)
            reading = route.read(call, reply) if source is None else None
        except BaseException as raised:
            self.watch.stop()
            error = self._fail(*self.timing.understand(raised))
            if isinstance(error, Exception):
                await self.settle_now()
            if error is raised:
                raise
            raise error from raised
        if source is not None:
            call.progress.open += 1
            call.record.streaming = True
            stream = self._stream(reply, source)
            await stream.open()
            return route.present(call, reply, stream)
        self.watch.stop()
        assert reading is not None
        problem = self._finish(reading, reply)
        if self._urgent:
            await self.settle_now()
        if problem is not None:
            raise problem
        return reply

    async def _admit(self) -> None:
        call, permit = self.call, self.permit
        progress, clock = call.progress, call.clock
        progress.given_up = None
        asked = clock.monotonic()
        try:
            if asked >= call.deadline:
                raise DeadlineExceededError("The deadline passed before the call could be sent.")
            await self._get_permit()
            if clock.monotonic() >= call.deadline:
                raise DeadlineExceededError("The deadline passed while the gates were deciding.")
        except BaseException as error:
            permit.give_back()
            failure = call.failure(error)
            if failure.kind.startswith("refused_"):
                self._begin(asked)
                call.note_failure(self.record, error, failure)
                call.record.attempts.append(self.record)
            elif failure.kind not in ("deadline", "cancelled"):  # A limit function's own error.
                progress.error, progress.failure = error, Failure("invalid")
            raise
        self._begin(asked)
        self.record.held_attos = permit.held
        self.record.degraded, self._urgent = permit.degraded, permit.probe
        self._list()

    def _get_permit(self) -> Any:
        return self.permit.get()

    def _begin(self, asked: float) -> None:
        call, progress = self.call, self.call.progress
        if progress.queued and call.share != inf:  # The share is of the time left, not of the wait.
            call.share = min(call.share + progress.queued / 2, call.deadline)
        self.timing = Timing(call)
        self.watch = self.timing.watch
        record = AttemptRecord(
            call.model, self.permit.provider, call.route.endpoint, call.clock.time()
        )
        record.wait_ms = (progress.waited + self.timing.began - asked) * 1000
        if progress.waited or progress.queued:
            record.rate_limit_wait_ms = progress.queued * 1000
            progress.waited = progress.queued = 0.0
        self.record = record

    def _list(self) -> None:
        self.call.record.attempts.append(self.record)

    def _source(self, reply: Any) -> Any:
        return self.call.route.source(self.call, reply)

    def _stream(self, reply: Any, source: Any) -> Stream:
        return Stream(self, source, self.call.route.format.reader(self.call.request))

    def _finish(self, reading: Reading, reply: Any) -> BaseException | None:
        """Settle a whole reply. Gives the error to raise in its place, if any."""
        if reading.error is not None:
            failure = self.call.route.failure(reading.error)
            failure.reading = reading if reading.usage else None
            message = "The provider's reply reports a failure."
            return self._fail(FailedReplyError(message, reply=reply), failure)
        estimated = reading.usage is None
        usage = reading.usage or self._likely_usage(reading, 0, complete=True)
        self._charge(reading, usage, estimated=estimated)
        return self._succeed(reading, reply)

    def _succeed(self, reading: Reading, reply: Any) -> BaseException | None:
        call, record = self.call, self.call.record
        record.chosen_model, record.used_fallback = call.model, call.target is not None
        record.finish_reason, record.tool_calls = reading.finish_reason, reading.tool_calls
        if not call.route.user_code:
            self.record.http_status = 200
            note_charged(reply)
        self._settle("ok")
        if self.permit.listening:
            self.permit.tell("success")
        if reading.finish_reason == "length" and self.permit.lowered_cap:
            error = self._capped(reply)
            call.note_failure(self.record, error, Failure("capped"))
            return error
        return None

    def _fail(self, error: BaseException, failure: Failure) -> BaseException:
        reading = failure.reading
        if reading is not None and reading.usage is not None:
            self._charge(reading, reading.usage, estimated=False)
            if reading.finish_reason == "length" and self.permit.lowered_cap:
                error, failure = self._capped(getattr(error, "completion", None)), Failure("capped")
        elif self.record.usage is None and (failure.maybe_billed or reading is not None):
            reading = reading or Reading()
            self._charge(reading, self._likely_usage(reading, 1, complete=False), estimated=True)
            self.record.outcome_unknown = True
        self.call.note_failure(self.record, error, failure)
        treatment = failure.treatment
        route = self.call.route
        pause, reason = (failure.retry_after or 0.0) if treatment.retry else 0.0, "retry_after"
        # With no credential to name, a pause would stop callers whose own is sound.
        if treatment.pause and route.credential:
            pause, reason = max(failure.retry_after or 0.0, PAUSE), failure.kind
        elif route.user_code:
            pause = 0.0
        self._urgent = True
        self._settle(
            "failed" if treatment.breaker else "neutral", min(pause, LONGEST_PAUSE), reason
        )
        if treatment.breaker:
            self.permit.tell("failure", error)
        return error

    def _capped(self, reply: Any) -> BudgetExceededError:
        return BudgetExceededError(
            f"The reply of {self.call.model} was cut at {self.permit.lowered_cap:,} tokens, all "
            f"that a hard budget in namespace {self.pipeline.setups[-1].namespace.name!r} could "
            "grant it. It is paid for; a plain reply is this error's `response`.",
            reason="capped",
            limit=self.permit.lowered_cap,
            response=reply,
        )

    def _likely_usage(self, reading: Reading, chunks: int, *, complete: bool) -> Usage:
        hold = self.permit.hold
        assert hold is not None
        if complete and hold.estimate is not None:
            return hold.estimate
        output = max(chunks, -(-reading.output_bytes // BYTES_PER_TOKEN))
        return hold.likely_usage(reading.usage, output or (hold.likely_output if complete else 0))

    def _charge(self, reading: Reading, usage: Usage, *, estimated: bool) -> None:
        record = self.record
        record.usage, record.cost_estimated = usage, estimated
        record.response_model, record.request_id = reading.model, reading.request_id
        record.finish_reason, record.tool_calls = reading.finish_reason, reading.tool_calls
        record.cost_attos = self._cost(usage, reading.model)
        hold = self.permit.hold
        if record.cost_attos is None and hold and hold.estimate and hold.priced:
            record.cost_attos, record.cost_estimated = (hold.fixed, 0), True

    def _cost(self, usage: Usage, answered: str | None) -> tuple[int, int] | None:
        call = self.call
        if call.route.priced and (model := call.model or answered):
            rates = call.prices.rates(call.route.provider, model, self.record.started, answered)
            if rates is not None:
                return rates.cost(usage)
        return None if usage.cost is None else FREE.cost(usage)

    def _settle(self, outcome: str, pause: float = 0.0, reason: str = "-") -> None:
        record, usage = self.record, self.record.usage or _NOTHING
        self.ended = True
        record.duration_ms = (self.call.clock.monotonic() - self.timing.began) * 1000
        cost = record.cost_attos
        self.permit.settle(
            f"{outcome}\0{'1' if record.outcome_unknown else '0'}\0"
            f"{nanos(cost[0] + cost[1]) if cost else 0}\0{usage.input_tokens}\0"
            f"{usage.output_tokens}\0{usage.cached_tokens}\0{int(pause * 1000)}\0{reason}\0"
        )
        if self.call.outer is not None:
            self.call.outer.saw(record)

    async def settle_now(self) -> None:
        call = self.call
        eager = not (self.pipeline.background and may_work_in_background())
        if eager and call.record.status != "running":  # The call ended with this stream.
            await self.pipeline.finish_now(call.port)
        elif self._urgent or eager:
            await self.permit.deliver()
        await self.timing.catch_up()

    # What follows serves a stream.

    def first_content(self) -> None:
        call = self.call
        self.timing.start_streaming()
        waited = (call.clock.monotonic() - self.timing.began) * 1000
        self.record.time_to_first_token_ms = waited
        if call.record.time_to_first_token_ms is None:
            call.record.time_to_first_token_ms = (
                self.record.started - call.record.started
            ) * 1000 + waited
        call.record.chosen_model, call.record.used_fallback = call.model, call.target is not None

    def end_stream(
        self, reader: StreamReader, chunks: int, raised: BaseException | None, closed: bool
    ) -> BaseException | None:
        error = self._end_stream(reader, chunks, raised, closed)
        self.call.progress.part_ended(error)
        return error

    def _end_stream(
        self, reader: StreamReader, chunks: int, raised: BaseException | None, closed: bool
    ) -> BaseException | None:
        error, failure = stream_problem(self.call, self.timing, reader, raised, closed)
        exact = reader.usage is not None and reader.usage_is_final
        if exact or chunks or failure is None:
            complete = failure is None and not closed
            usage = reader.usage if exact else self._likely_usage(reader, chunks, complete=complete)
            assert usage is not None
            self._charge(reader, usage, estimated=not exact)
        if error is None or failure is None:
            return self._succeed(reader, None)
        if not chunks and failure.maybe_billed and failure.kind == "connection":
            self._charge(reader, self._likely_usage(reader, 0, complete=False), estimated=True)
        return self._fail(error, failure)

    def defer(self, job: Callable[[], None]) -> None:
        self.pipeline.admissions[0].session.defer(job)
