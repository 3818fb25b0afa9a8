"""Our streams, as instances of each library's own stream class."""

from typing import Any, Self

from resilience.clients.adapter import mixed
from resilience.core.records import CallRecord
from resilience.core.stream import Stream


class Lookalike:
    """Reads and closes our stream. The rest is the library's stream's, which knows nothing of
    this object, so dropping it ends the stream at once."""

    record: CallRecord
    _ours: Stream
    _theirs: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_theirs"), name)

    def __del__(self) -> None:
        """The library's own stream does its own tidying."""

    def __iter__(self) -> Stream:
        return self._ours

    def __next__(self) -> Any:
        return self._ours.__next__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ours.close()

    def close(self) -> Any:
        return self._ours.close()


class AsyncLookalike:
    record: CallRecord
    _ours: Stream

    __getattr__ = Lookalike.__getattr__
    __del__ = Lookalike.__del__

    def __aiter__(self) -> Stream:
        return self._ours

    def __anext__(self) -> Any:
        return self._ours.__anext__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._ours.aclose()

    async def aclose(self) -> None:
        await self._ours.aclose()

    close = aclose


def lookalike(theirs: Any, ours: Stream, is_async: bool) -> Any:
    view = object.__new__(mixed(AsyncLookalike if is_async else Lookalike, theirs.__class__))
    view.__dict__.update(_theirs=theirs, _ours=ours, _iterator=ours, record=ours.record)
    return view
