"""What one call of an agent tells the agent's layers, and the layers that read its stream."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from resilience.core.call import Call, Handler
from resilience.core.port import END
from resilience.core.records import CallRecord


@dataclass(slots=True)
class Exchange:
    on_chunk: Callable[[str], Any] | None
    cache_key: Any
    record: CallRecord | None = None
    delivered: bool = False
    """`on_chunk` has been given some text."""
    gathered: bool = False
    """A reply was streamed, with no `on_chunk`."""
    broken: Exception | None = None


current: ContextVar[Exchange] = ContextVar("resilience_exchange")


def chosen_key(call: Call) -> Any:
    """The agent's own cache key, which stands for its prompts but not for its other settings."""
    key = current.get().cache_key
    rest = sorted(pair for pair in call.request.items() if pair[0] != "messages")
    return None if key is None else (key, rest)


async def note_record(call: Call, call_next: Handler) -> Any:
    """`last_call()` would not do, since a hook or a callback may make calls of its own."""
    exchange = current.get()
    exchange.record = call.record
    try:
        return await call_next(call)
    finally:
        call.record.streaming |= exchange.gathered


async def stream_to_callback(call: Call, call_next: Handler) -> Any:
    """Lies outside the fallbacks, since text that has been delivered cannot be taken back."""
    exchange = current.get()
    if exchange.on_chunk is None:
        return await call_next(call)
    if exchange.broken is not None:
        raise exchange.broken  # Another stack, around this one, must not repeat what was delivered.
    try:
        return await _gathered(call, call_next, exchange)
    except Exception as error:
        exchange.broken = error if exchange.delivered else None
        raise


async def stream_unseen(call: Call, call_next: Handler) -> Any:
    """Lies inside them: nobody has seen this stream, so a fallback can replace a bad one."""
    if call.stream:
        return await call_next(call)
    exchange = current.get()
    exchange.gathered = True
    reply = await _gathered(call, call_next, exchange)
    call.record.streaming = False  # until the call ends, or Fallback would not judge the reply
    return reply


async def _gathered(call: Call, call_next: Handler, exchange: Exchange) -> Any:
    """Streams for the layers inside, and gives those outside, such as a cache, a whole reply."""
    port, pieces = call.port, []
    stream = await call_next(call.replace(stream=True, request={**call.request, "stream": True}))
    try:
        while (chunk := await port.result(port.next(stream))) is not END:
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                pieces.append(piece)
                if exchange.on_chunk is not None:
                    exchange.delivered = True
                    await port.result(exchange.on_chunk(piece))
    finally:
        await port.result(stream.close())
    message = {"role": "assistant", "content": "".join(pieces)}
    choice = {"index": 0, "message": message, "finish_reason": call.record.finish_reason}
    return call.route.load(call, {"model": call.record.chosen_model, "choices": [choice]})
