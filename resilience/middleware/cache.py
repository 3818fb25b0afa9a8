"""The `Cache` layer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from budgets.options import Options, Period
from resilience.core.call import Call, Handler, Layer
from resilience.core.errors import StoreUnavailableError
from resilience.middleware.cache_entries import FORMAT, MISS, entry_for, reply_from
from resilience.middleware.cache_flights import Flight, flights, leading
from resilience.middleware.cache_keys import content_of, digest
from resilience.middleware.cache_streams import copying
from resilience.store.base import Argument, lua, script
from resilience.store.namespace import Namespace

log = logging.getLogger("resilience")

Size = Annotated[int, Field(ge=1, le=2**40, strict=True)]
NotePaid = Callable[[object], None]
"""Is told of each hit, so that a decorated function which hands it on is not charged for it."""

_SCRIPT = script(lua("resilience.middleware", "cache"))
_WHOLE = (None, "stop", "tool_calls")
_FAILED_LEADERS = 2
"""After this many, the calls that wait go on side by side, as they would with no cache."""
_ADVICE = (
    "A call to %s is not cached, since its request or key holds a value that has no JSON form. "
    "Give Cache a key= that returns text, numbers, lists, dicts or pydantic models."
)

_skipping: ContextVar[bool] = ContextVar("resilience_skip_cache", default=False)


class Cache(Options):
    """Answers a repeated call from the store, and lets identical calls share one request.

    `key` is a function of the call whose result stands for the request, or None not to cache it.
    `keep` judges a reply. Labels are a part of the key, but for those in `ignore_labels`.
    """

    per_request: ClassVar[bool] = True
    """It applies to the requests inside a decorated function too."""

    ttl: Period = 3600.0
    version: str | int = ""
    key: Callable[[Call], Any] | None = None
    keep: Callable[[Any], Any] | None = None
    ignore_labels: frozenset[str] = frozenset()
    max_reply_bytes: Size = 1_000_000
    max_bytes: Size = 32_000_000

    @field_validator("ignore_labels")
    @classmethod
    def _check_ignored(cls, names: frozenset[str]) -> frozenset[str]:
        if "tenant" in names:
            raise ValueError("ignore_labels cannot name tenant: no tenant gets another's reply.")
        return names

    @staticmethod
    @contextmanager
    def skip() -> Iterator[None]:
        """The calls in this `with` block neither read nor fill any cache."""
        token = _skipping.set(True)
        try:
            yield
        finally:
            _skipping.reset(token)

    def for_namespace(self, namespace: Namespace, note_paid: NotePaid) -> Layer:
        return _BoundCache(self, namespace, note_paid).handle


class _BoundCache:
    def __init__(self, options: Cache, namespace: Namespace, note_paid: NotePaid) -> None:
        self._note_paid = note_paid
        self._options = options
        self._namespace = namespace
        self._ignored = options.ignore_labels | {"step"}
        self._life = max(round(options.ttl * 1000), 1)
        self._advised = False

    async def handle(self, call: Call, call_next: Handler) -> Any:
        call.record.cache_hit = False  # A layer outside may have turned down a hit.
        key = await self._key(call)
        if call.stream and key is not None:
            return await self._stream(call, call_next, key)
        failures = 0
        while key is not None and failures < _FAILED_LEADERS:
            mine = Flight(self)
            flight = flights.by_key.setdefault(self._namespace.place + key, mine)
            if flight is mine:
                return await self._lead(call, call_next, key, flight)
            if not await flight.wait(call):
                break
            if flight.fell_back and flight.cache is not self:
                break  # Another stack's fallback may be a model that this one would not use.
            if (reply := self._hit(call, flight.entry)) is not MISS:
                return reply
            if flight.error is None:
                break  # Its reply was of a kind that cannot be copied.
            failures += issubclass(flight.error, Exception)  # A cancel says nothing of the request.
        return await call_next(call)

    async def _key(self, call: Call) -> str | None:
        if call.target is not None or not call.model or _skipping.get():
            return None
        if call.stream and self._options.keep:
            return None
        if call.model in getattr(call.route, "seen_models", ()):
            return None  # The function's requests are cached, which sees its prompts too.
        options = self._options
        content = await call.port.result(options.key(call)) if options.key else content_of(call)
        if content is None:
            return None
        labels = sorted(pair for pair in call.labels.items() if pair[0] not in self._ignored)
        key = digest(call, FORMAT, options.version, self._life, labels, content)
        if key is None and not self._advised:
            self._advised = True
            log.warning(_ADVICE, call.model)
        return key

    async def _lead(self, call: Call, call_next: Handler, key: str, flight: Flight) -> Any:
        flying, token = flights.by_key, leading.set((*leading.get(), flight))
        try:
            entry = await self._ask(call, key)
            if (reply := self._hit(call, entry)) is not MISS:
                flight.entry = entry
                return reply
            reply = await call_next(call)
            flight.entry, flight.fell_back = entry_for(call, reply), call.record.used_fallback
            flight.land()
            await self._keep(call, key, reply, flight.entry)
            return reply
        except BaseException as error:
            flight.error = type(error)
            raise
        finally:
            del flying[self._namespace.place + key]
            flight.land()
            # A task that is destroyed while pending is unwound in some other context.
            if flight in leading.get():
                leading.reset(token)

    async def _stream(self, call: Call, call_next: Handler, key: str) -> Any:
        """Streams share no request, since one slow reader would hold up the rest."""
        if (reply := self._hit(call, await self._ask(call, key))) is not MISS:
            return reply

        async def on_end(chunks: list[Any]) -> None:
            await self._keep(call, key, chunks, entry_for(call, chunks))

        return await call_next(copying(call, self._options.max_reply_bytes, on_end))

    def _hit(self, call: Call, entry: str | None) -> Any:
        reply = reply_from(call, entry) if entry else MISS
        self._note_paid(reply)
        return reply

    async def _keep(self, call: Call, key: str, reply: Any, entry: str | None) -> None:
        record, options = call.record, self._options
        if record.fallback_reason or record.finish_reason not in _WHOLE:
            return
        if entry is None or len(entry) > options.max_reply_bytes:
            return
        if options.keep is None or await call.port.result(options.keep(reply)):
            await self._ask(call, key, entry, self._life, options.max_bytes)

    async def _ask(self, call: Call, *args: Argument) -> Any:
        """Run the script. While the store is away, every call is a miss."""
        if self._namespace.is_skipped(strict=False):
            return None
        try:
            return await self._namespace.run(call.port, _SCRIPT, args)
        except StoreUnavailableError:
            return None
