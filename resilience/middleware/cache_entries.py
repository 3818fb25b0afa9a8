"""An entry is JSON: what the call's record says of a reply, then the reply."""

import json
import logging
from typing import Any, Final

from budgets.usage import Usage
from resilience.core.call import Call
from resilience.core.format import Reading
from resilience.core.records import AttemptRecord
from resilience.middleware.cache_streams import Replay

log = logging.getLogger("resilience")

FORMAT: Final = 1
MISS: Final = object()


def entry_for(call: Call, reply: Any) -> str | None:
    """None if the reply would not come back as it is. For a stream, give its dumped chunks."""
    record, route = call.record, call.route
    try:
        if route.user_code:
            # Where its requests were seen, those are cached instead.
            reply = reply if not call.progress.superseded and _is_json(reply) else None
        elif not call.stream:
            reply = route.dump(call, reply)
        facts = (record.chosen_model, record.used_fallback, record.fallback_reason)
        entry = (*facts, record.finish_reason, record.tool_calls, reply)
        return None if reply is None else json.dumps(entry, separators=(",", ":"))
    except Exception as error:  # The reply is paid for, so the caller gets it whatever happens.
        log.warning("A reply could not be cached: %s.", type(error).__name__)
        return None


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(name) is str and _is_json(item) for name, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def reply_from(call: Call, entry: str) -> Any:
    """The caller's own copy of the reply, noted in its record as a hit; or MISS."""
    record, route, chunks = call.record, call.route, None
    try:
        *facts, tool_calls, reply = json.loads(entry)
        if call.stream:
            empty, chunks = route.load_stream(call, reply)
            reply = route.present(call, empty, Replay(call, chunks))
        elif not route.user_code:
            reply = route.load(call, reply)
    except Exception as error:
        log.warning("A cached reply could not be read: %s.", type(error).__name__)
        return MISS
    record.chosen_model, record.used_fallback, record.fallback_reason, record.finish_reason = facts
    record.tool_calls = tuple(tool_calls)
    record.cache_hit = all(attempt.usage is None for attempt in record.attempts)
    if call.outer is not None:
        # A decorated function that hands this reply on must not be charged for the usage in it.
        reading = route.read(call, reply) if chunks is None else _read_stream(call, chunks)
        seen = AttemptRecord(call.model, "", "", record.started)
        seen.usage, seen.response_model = reading.usage or Usage(), reading.model
        call.outer.saw(seen)
    return reply


def _read_stream(call: Call, chunks: list[Any]) -> Reading:
    reader = call.route.format.reader(call.request)
    for chunk in chunks:
        reader.feed(chunk)
    return reader
