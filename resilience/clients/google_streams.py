"""google-genai's streams: generators that send nothing until they are first read."""

import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar, Token
from typing import Any, Self

import wrapt

from resilience.clients.formats.gemini_usage import gemini_usage
from resilience.core.records import CallRecord
from resilience.core.scope import active_scope, current_scope
from resilience.core.stream import Stream


def drop_unreadable_usage(body: Any) -> bool:
    """The SDK would raise at a count that is no integer, and lose the reply. True if dropped."""
    used = body.get("usageMetadata") if isinstance(body, dict) else None
    if used is None:
        return False
    if type(used) is dict:
        for name, value in used.items():
            if type(value) is not int and value is not None and name.endswith("Count"):
                break
        else:
            return False
        if gemini_usage(used):
            return False
    del body["usageMetadata"]
    return True


class Chunks:
    """The JSON chunks of a response. An error among them is raised as the SDK would."""

    def __init__(self, response: Any, is_async: bool) -> None:
        self._response = response
        self._chunks = response.async_segments() if is_async else response.segments()

    def __next__(self) -> Any:
        return self._checked(next(self._chunks))

    async def __anext__(self) -> Any:
        return self._checked(await anext(self._chunks))

    def _checked(self, chunk: Any) -> Any:
        if isinstance(chunk, dict) and isinstance(error := chunk.get("error"), dict):
            errors = sys.modules["google.genai.errors"]
            errors.APIError.raise_error(error.get("code"), chunk, self._response)
        drop_unreadable_usage(chunk)
        return chunk

    def close(self) -> None:
        self._response.response_stream.close()

    async def aclose(self) -> None:
        http = self._response.response_stream
        if hasattr(http, "aclose"):
            await http.aclose()
        else:  # aiohttp
            http.close()


class _Current:
    """The stream that a generator is reading. Function calling reads several in turn."""

    record: CallRecord | None = None
    stream: Callable[[], Stream | None] = staticmethod(lambda: None)
    """Weak, because a connection keeps the context that it was opened in."""

    def __init__(self) -> None:
        self._scope = current_scope()

    def enter(self) -> tuple[Token[Any], Token[Any]]:
        """Go back to where the generator was asked for: any read may send another request."""
        return active_scope.set(self._scope), _current.set(self)


_current: ContextVar[_Current | None] = ContextVar("resilience_google_stream", default=None)


class StreamedResponse:
    """Our stream, as the SDK's HTTP response."""

    def __init__(self, headers: Mapping[str, str], stream: Stream) -> None:
        self.headers = headers
        self._stream = stream
        if current := _current.get():
            current.stream, current.record = weakref.ref(stream), stream.record

    def segments(self) -> Stream:
        return self._stream

    __aiter__ = segments


class _Lazy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The SDK's generator, read with the labels, run and stacks of the place that asked for it."""

    def __init__(self, chunks: Any) -> None:
        super().__init__(chunks)
        self._self_current = _Current()

    @property
    def record(self) -> CallRecord | None:
        """The record of the latest request; None until the first chunk is read."""
        return self._self_current.record


class LazyStream(_Lazy):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        scope, current = self._self_current.enter()
        try:
            return next(self.__wrapped__)
        finally:
            _current.reset(current)
            active_scope.reset(scope)

    def close(self) -> None:
        if stream := self._self_current.stream():
            stream.close()
        self.__wrapped__.close()


class AsyncLazyStream(_Lazy):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        scope, current = self._self_current.enter()
        try:
            return await anext(self.__wrapped__)
        finally:
            _current.reset(current)
            active_scope.reset(scope)

    async def aclose(self) -> None:
        if stream := self._self_current.stream():
            await stream.aclose()
        await self.__wrapped__.aclose()
