"""What one call of an agent tells the agent's layers, and the layer that reads its stream."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from resilience.core.call import Call, Handler
from resilience.core.port import END
from resilience.core.records import CallRecord


@dataclass(slots=True)
class Exchange:
    streams: bool
    on_chunk: Callable[[str], Any] | None
    cache_key: Any
    record: CallRecord | None = None
    delivered: bool = False
    """`on_chunk` has been given some text."""
    broken: Exception | None = None


current: ContextVar[Exchange] = ContextVar("resilience_exchange")


def chosen_key(call: Call) -> Any:
    """The agent's own cache key, which stands for its prompts but not for its other settings."""
    key = current.get().cache_key
    rest = sorted(pair for pair in call.request.items() if pair[0] != "messages")
    return None if key is None else (key, rest)


async def note_record(call: Call, call_next: Handler) -> Any:
    """`last_call()` would not do, since a hook or a callback may make calls of its own."""
    current.get().record = call.record
    return await call_next(call)


async def gather_stream(call: Call, call_next: Handler) -> Any:
    """Streams for the layers inside, and gives those outside, such as a cache, a whole reply."""
    exchange = current.get()
    if not exchange.streams:
        return await call_next(call)
    if exchange.broken is not None:
        raise exchange.broken  # Another stack, around this one, must not repeat what was delivered.
    port, pieces = call.port, []
    stream = await call_next(call.replace(stream=True, request={**call.request, "stream": True}))
    try:
        while (chunk := await port.result(port.next(stream))) is not END:
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                pieces.append(piece)
                if exchange.on_chunk is not None:
                    exchange.delivered = True
                    await port.result(exchange.on_chunk(piece))
    except Exception as error:
        exchange.broken = error
        raise
    finally:
        await port.result(stream.close())
    message = {"role": "assistant", "content": "".join(pieces)}
    choice = {"index": 0, "message": message, "finish_reason": call.record.finish_reason}
    return call.route.load(call, {"model": call.record.chosen_model, "choices": [choice]})
