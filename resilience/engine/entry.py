"""Where every call starts and ends, whichever way it came in."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from resilience.core.call import Call, Progress, describe
from resilience.core.errors import FailedReplyError, ResilienceError
from resilience.core.process import may_work_in_background
from resilience.core.records import CallRecord, latest_call
from resilience.core.scope import current_scope, merged_labels
from resilience.core.watch import is_sending
from resilience.engine.function_attempt import FunctionAttempt
from resilience.engine.pipeline import Pipeline, Setups, pipeline_for

_NO_LABELS: Mapping[str, str] = {}


def watching() -> bool:
    """Whether a request made here by an unwrapped client should go through a stack."""
    return bool(current_scope().setups) and not is_sending()


async def enter(call: Call, setups: Setups = (), labels: Mapping[str, str] = _NO_LABELS) -> Any:
    """Take a call through these stacks, and those of the functions and runs around it."""
    scope = current_scope()
    setups = scope.setups + setups
    if not labels:
        call.labels = scope.labels
    elif call.route.user_code:  # A function's labels are a `context` around its body.
        call.labels = merged_labels(scope.labels, labels)
    else:  # A client's are defaults.
        call.labels = merged_labels(labels, scope.labels)
    call.runs, call.deadline = scope.runs, scope.deadline
    outer = scope.attempt
    while outer is not None and outer.ended:  # A task or thread has outlived its function.
        outer = outer.call.outer
    call.outer = outer
    if call.model:
        pipeline = pipeline_for(setups)
    else:
        pipeline = pipeline_for(
            setups, "none" if outer and outer.call.model else "timeout and retry"
        )
    call.clock, call.prices = pipeline.clock, pipeline.prices
    call.estimate = call.estimate or scope.estimate or pipeline.estimate
    if outer is not None and (call.model or not outer.call.model):
        if outer.enclose(call):
            return await _join(call, outer, setups)
        if outer.call.model:
            call.deadline = min(call.deadline, outer.call.deadline)

    record = call.record = CallRecord(call.model, call.labels, call.clock.time())
    for calls in scope.collectors:
        calls.append(record)
    if scope.parent is not None:
        record.nest_in(scope.parent)
    if scope.metadata is not None:
        record.metadata = scope.metadata
    if call.stream:
        record.streaming = True
    elif call.route.format.embedding:
        record.operation = "embeddings"
    progress = call.progress = Progress(partial(_end, pipeline, record))
    latest_call.set(record)
    for telemetry, counts in pipeline.telemetries:
        if counts:
            telemetry.started(record)
    try:
        reply = await pipeline.handle(call)
    except BaseException as raised:
        error = _error_to_raise(call, raised)
        progress.failure = call.failure(error)
        if outer is not None:
            outer.call.progress.given_up = error
        progress.part_ended(error)
        if isinstance(error, FailedReplyError):
            return error.reply
        if error is raised:
            raise
    else:
        progress.part_ended(None)
        return reply
    finally:
        if call.route.user_code or outer is not None:
            _leave_latest(call)
        if not (pipeline.background and may_work_in_background()):
            await pipeline.finish_now(call.port)
    try:
        raise error  # outside the handler, so that it keeps the context that it had
    finally:
        del error


async def _join(call: Call, outer: FunctionAttempt, setups: Setups) -> Any:
    """The request that a function makes to its model: part of the function's own call."""
    around = outer.call
    for name in ("record", "progress", "share", "has_fallback", "tried", "target"):
        setattr(call, name, getattr(around, name))
    for name in ("attempt_timeout", "first_token_timeout", "idle_timeout"):
        setattr(call, name, getattr(around, name))
    call.deadline = min(call.deadline, around.deadline)
    call.share_length, call.lowered_cap = around.share_length, outer.permit.lowered_cap
    # A function that names its model in its body cannot follow a fallback by itself.
    if around.target is not None and call.model in (around.model, around.record.model):
        first = call.replace(model=around.record.model)
        call = call.route.retarget(first, around.target).replace(target=around.target)
    try:
        return await pipeline_for(setups, outer.pipeline.setups).handle(call)
    except FailedReplyError as failed:
        return failed.reply


def _error_to_raise(call: Call, raised: BaseException) -> BaseException:
    """When all fails: the last provider's error or, if none was reached, the first refusal."""
    progress = call.progress
    ours = raised is progress.error and isinstance(raised, ResilienceError)
    if ours and call.failure(raised).kind.startswith("refused_"):
        return progress.provider_error or progress.first_refusal or raised
    return raised


def _end(
    pipeline: Pipeline, record: CallRecord, progress: Progress, error: BaseException | None
) -> None:
    record.duration_ms = (pipeline.clock.time() - record.started) * 1000
    # A function whose requests are calls of their own is no call itself.
    hidden = progress.superseded and not (record.attempts or record.cache_hit)
    if error is None:
        record.status = "success"
    else:
        failure = progress.failure
        assert failure is not None
        record.status = "timeout" if failure.kind in ("timeout", "deadline") else "error"
        record.error_class, record.error_kind = type(error).__name__, failure.kind
        record.error = describe(error, failure)
        if not hidden:
            _annotate(error, record)
    for telemetry, counts in pipeline.telemetries:
        if hidden:
            telemetry.discard(record)
        else:
            telemetry.finished(record, counts)


def _annotate(error: BaseException, record: CallRecord) -> None:
    with suppress(AttributeError):  # An exception may be frozen.
        if not isinstance(getattr(error, "record", None), CallRecord | None):
            return
        error.record = record  # type: ignore[attr-defined]
        if any(not attempt.short_circuited for attempt in record.attempts) or record.attempts[1:]:
            lines = (f"  {n}. {repr(each)[1:-1]}" for n, each in enumerate(record.attempts, 1))
            error.add_note("\n".join((f"Attempts of call {record.id}:", *lines)))


def _leave_latest(call: Call) -> None:
    """Make `last_call()` right after a function, even if its requests ran in other contexts."""
    progress = call.progress
    latest = call.record
    if progress.superseded and not latest.attempts and progress.latest_inner is not None:
        latest = progress.latest_inner
    latest_call.set(latest)
    if call.outer is not None:
        call.outer.call.progress.latest_inner = latest
