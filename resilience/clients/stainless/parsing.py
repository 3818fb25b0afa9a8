"""A reply that was billed, and that the SDK then failed to parse."""

from collections.abc import Callable
from json import JSONDecodeError
from typing import Any

from resilience.clients.errors import classify
from resilience.core.failure import Failure
from resilience.core.format import Format


def tagging_errors(wire: Format, parser: Callable[[Any], Any], reply: Any) -> Any:
    """Run the SDK's parser. An error of its takes the reply's usage along."""
    try:
        return parser(reply)
    except Exception as error:
        error.__dict__["_resilience_reading"] = wire.read(reply)
        raise


def parse_failure(error: object) -> Failure | None:
    reading = getattr(error, "_resilience_reading", None)
    if reading is None:
        return Failure("server", maybe_billed=True) if type(error) is JSONDecodeError else None
    if reading.error is not None:  # there was nothing to parse
        return classify(reading.error)
    kind = "content_filter" if reading.finish_reason == "content_filter" else "parse"
    return Failure(kind, request_id=reading.request_id, maybe_billed=True, reading=reading)
