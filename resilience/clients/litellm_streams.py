"""Keeps what litellm makes up at the end of a stream from passing as the provider's word."""

from typing import Any, Self


class WithoutGuesses:
    """A stream without the usage that litellm counts itself when the provider sends none, and
    without the "stop" that it gives a stream which ended before anything came."""

    def __init__(self, stream: Any, keep_usage: bool) -> None:
        self._stream = stream
        self._keep_usage = keep_usage
        self._started = False

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        while self._is_a_guess(chunk := next(self._stream)):
            pass
        return chunk

    async def __anext__(self) -> Any:
        while self._is_a_guess(chunk := await anext(self._stream)):
            pass
        return chunk

    def _is_a_guess(self, chunk: Any) -> bool:
        stream = self._stream
        if not chunk.choices:
            reported = (getattr(each, "usage", None) for each in reversed(stream.chunks))
            if (self._keep_usage and self._started) or not getattr(chunk, "usage", None):
                return False
            return not any(usage and usage.total_tokens for usage in reported)
        if not self._started and chunk.choices[0].finish_reason:
            return not (stream.received_finish_reason or stream.intermittent_finish_reason)
        self._started = True
        return False
