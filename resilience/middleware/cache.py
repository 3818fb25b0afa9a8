"""The `Cache` layer."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from budgets.options import Options, Period
from resilience.core.call import Call, Handler, Layer
from resilience.core.errors import StoreUnavailableError
from resilience.core.records import AttemptRecord
from resilience.middleware.cache_flights import Flight, Flights, leading
from resilience.middleware.cache_keys import content_of, digest, dump, load
from resilience.store.base import Argument, lua, script
from resilience.store.namespace import Namespace

log = logging.getLogger("resilience")

Size = Annotated[int, Field(ge=1, le=2**40, strict=True)]

_SCRIPT = script(lua("resilience.middleware", "cache"))
_ENTRY_FORMAT = 1
_WHOLE = (None, "stop", "tool_calls")
_FAILED_LEADERS = 2
"""After this many, the calls that wait go on side by side, as they would with no cache."""
_MISS: Any = object()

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

    def for_namespace(self, namespace: Namespace) -> Layer:
        return _BoundCache(self, namespace).handle


class _BoundCache:
    def __init__(self, options: Cache, namespace: Namespace) -> None:
        self._options = options
        self._namespace = namespace
        self._ignored = options.ignore_labels | {"step"}
        self._life = max(round(options.ttl * 1000), 1)
        self._flights = Flights()

    async def handle(self, call: Call, call_next: Handler) -> Any:
        call.record.cache_hit = False  # A layer outside may have turned down a hit.
        key = await self._key(call)
        failures = 0
        while key is not None and failures < _FAILED_LEADERS:
            mine = Flight()
            flight = self._flights.by_key.setdefault(key, mine)
            if flight is mine:
                return await self._lead(call, call_next, key, flight)
            if not await flight.wait(call):
                break
            if flight.entry is not None and (reply := _hit(call, flight.entry)) is not _MISS:
                return reply
            if flight.error is None:
                break  # Its reply was of a kind that cannot be copied.
            failures += issubclass(flight.error, Exception)  # A cancel says nothing of the request.
        return await call_next(call)

    async def _key(self, call: Call) -> str | None:
        if call.stream or call.target is not None or not call.model or _skipping.get():
            return None
        if call.model in getattr(call.route, "seen_models", ()):
            return None  # The function's requests are cached, which sees its prompts too.
        options = self._options
        content = await call.port.result(options.key(call)) if options.key else content_of(call)
        if content is None:
            return None
        labels = sorted(pair for pair in call.labels.items() if pair[0] not in self._ignored)
        return digest(call, _ENTRY_FORMAT, options.version, self._life, labels, content)

    async def _lead(self, call: Call, call_next: Handler, key: str, flight: Flight) -> Any:
        flights, token = self._flights.by_key, leading.set((*leading.get(), flight))
        try:
            if kept := await self._ask(call, key):
                entry = kept.partition(" ")[2]
                if (reply := _hit(call, entry)) is not _MISS:
                    flight.entry = entry
                    return reply
            reply = await call_next(call)
            flight.entry = made = _entry(call, reply)
            if made is not None:
                flight.land()
                if await self._worth_keeping(call, reply, made):
                    await self._ask(call, key, made, self._life, self._options.max_bytes)
            return reply
        except BaseException as error:
            flight.error = type(error)
            raise
        finally:
            del flights[key]
            flight.land()
            # A task that is destroyed while pending is unwound in some other context.
            if flight in leading.get():
                leading.reset(token)

    async def _worth_keeping(self, call: Call, reply: Any, entry: str) -> bool:
        record, options = call.record, self._options
        if record.fallback_reason or record.finish_reason not in _WHOLE:
            return False
        if len(entry) > options.max_reply_bytes:
            return False
        return options.keep is None or bool(await call.port.result(options.keep(reply)))

    async def _ask(self, call: Call, *args: Argument) -> Any:
        """Run the script. While the store is away, every call is a miss."""
        if self._namespace.outage is not None:
            return None
        try:
            return await self._namespace.run(call.port, _SCRIPT, args)
        except StoreUnavailableError:
            return None


def _entry(call: Call, reply: Any) -> str | None:
    record = call.record
    if call.route.user_code and call.progress.superseded:
        return None
    try:
        dumped = dump(call, reply)
        facts = (record.chosen_model, record.used_fallback, record.fallback_reason)
        entry = (*facts, record.finish_reason, record.tool_calls, dumped)
        return None if dumped is None else json.dumps(entry, separators=(",", ":"))
    except Exception as error:  # The reply is paid for, so the caller gets it whatever happens.
        log.warning("A reply could not be cached: %s.", type(error).__name__)
        return None


def _hit(call: Call, entry: str) -> Any:
    """The caller's own copy of the reply, noted in its record."""
    record = call.record
    try:
        chosen, used_fallback, reason, finish_reason, tool_calls, dumped = json.loads(entry)
        reply = load(call, dumped)
    except Exception as error:
        log.warning("A cached reply could not be read: %s.", type(error).__name__)
        return _MISS
    record.cache_hit = all(attempt.usage is None for attempt in record.attempts)
    record.chosen_model, record.used_fallback, record.fallback_reason = chosen, used_fallback, reason
    record.finish_reason, record.tool_calls = finish_reason, tuple(tool_calls)
    if call.outer is not None:
        # A decorated function that hands this reply on must not be charged for the usage in it.
        reading = call.route.read(call, reply)
        seen = AttemptRecord(call.model, "", "", record.started)
        seen.usage, seen.response_model = reading.usage, reading.model
        call.outer.saw(seen)
    return reply
