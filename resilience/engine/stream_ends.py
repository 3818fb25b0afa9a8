"""Judges how a stream ended, so that a broken one never looks complete."""

from resilience.core.call import Call
from resilience.core.errors import StreamInterruptedError
from resilience.core.failure import Failure
from resilience.core.format import StreamReader
from resilience.engine.timing import Timing


def stream_problem(
    call: Call, timing: Timing, reader: StreamReader, raised: BaseException | None, closed: bool
) -> tuple[BaseException | None, Failure | None]:
    """The error for the caller and what it means; None twice if the stream ended well."""
    name = f"The stream of {call.model}"
    if raised is not None:
        error, failure = timing.understand(raised)
        lost = failure.kind in ("connection", "timeout", "deadline")
        if lost and reader.ended and not call.route.user_code:
            return None, None  # All the content arrived, and only the usage is missing.
        if error is not raised:
            error.__cause__ = raised
        if lost and isinstance(error, Exception) and not isinstance(error, StreamInterruptedError):
            what = error if error is not raised else type(error).__name__
            error = StreamInterruptedError.also(error, f"{name} broke off: {what}")
        return error, failure
    if reader.error is not None:
        failure = call.route.failure(reader.error)
        return StreamInterruptedError(f"{name} reported a failure: {failure.code}"), failure
    if not (reader.ended or closed):
        cut = StreamInterruptedError(f"{name} ended before the provider had finished it.")
        return cut, Failure("connection", maybe_billed=True)
    return None, None
