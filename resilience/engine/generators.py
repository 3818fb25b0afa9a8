"""A decorated generator, or any iterator that a decorated function returns, as a stream."""

from typing import Any

from resilience.core.format import StreamReader
from resilience.core.port import END, drive
from resilience.core.route import Source
from resilience.core.stream import Stream, StreamAttempt


class Steps:
    """Takes the next item from an iterator, by `next`, `send` or `throw`, sync or async."""

    def __init__(self, reply: Any, source: Source) -> None:
        self.reply = reply
        self.iterator, self.close = source
        self.returned: Any = None

    def __next__(self) -> Any:
        return self.step("__next__")

    def __anext__(self) -> Any:
        return self.astep("__anext__")

    def step(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self.iterator, method)(*args)
        except StopIteration as done:
            self.returned = done.value
            return END

    async def astep(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self.iterator, method)(*args)
        except StopAsyncIteration:
            return END


class FunctionStream(Stream):
    """Every item is content: only the function knows what its caller can do without."""

    _all_content = True

    def __init__(self, attempt: StreamAttempt, steps: Steps, reader: StreamReader) -> None:
        super().__init__(attempt, (steps, steps.close), reader)
        self._steps = steps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._steps.reply, name)

    def _given(self, item: Any) -> Any:
        if item is END:
            raise StopIteration(self._steps.returned)
        return item

    def __next__(self) -> Any:
        return self._given(drive(self.pull()))

    async def __anext__(self) -> Any:
        if (item := await self.pull()) is END:
            raise StopAsyncIteration
        return item

    def send(self, value: Any) -> Any:
        return self._given(drive(self.pull(lambda steps: steps.step("send", value))))

    def throw(self, *error: Any) -> Any:
        self._ready.clear()
        return self._given(drive(self.pull(lambda steps: steps.step("throw", *error))))

    async def advance(self, method: str, *args: Any) -> Any:
        """The next item of an async generator after `asend` or `athrow`, or END."""
        return await self.pull(lambda steps: steps.astep(method, *args))
