"""The `Fallback` layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import Any

from budgets.options import OptionError, Options
from budgets.prices import bare_name
from resilience.core.call import Call, Handler, mark_failed
from resilience.core.errors import UnsuitableTargetError
from resilience.core.failure import Failure, FallbackReason
from resilience.core.records import AttemptRecord
from resilience.core.route import Target

Choice = str | Target
Chain = tuple[Target, ...]

_ANY_MODEL = "*"
_NO_REPLY: Any = object()


class Fallback(Options):
    """Tries other models, in order, when one fails or is refused.

    Give the models, or a mapping from a model to its own chain ("*" is any other model). `when`
    judges a successful reply, and a true result sends the call on to the next model. `safety` lets
    a request that a content filter stopped go on too.
    """

    chains: Mapping[str, Chain] = {}
    when: Callable[[Any], Any] | None = None
    safety: bool = False

    def __init__(
        self,
        *models: Choice | Sequence[Choice] | Mapping[str, Choice | Sequence[Choice]],
        when: Callable[[Any], Any] | None = None,
        safety: bool = False,
        **unknown: Any,
    ) -> None:
        given = models[0] if len(models) == 1 else models
        table = given if isinstance(given, Mapping) else {_ANY_MODEL: given}
        chains = {bare_name(model): _chain(choices) for model, choices in table.items()}
        if not any(chains.values()):
            raise OptionError('Fallback needs a model to go to, as in Fallback("gpt-4o-mini").')
        super().__init__(**{"chains": chains, "when": when, "safety": safety} | unknown)

    @property
    def targets(self) -> list[Target]:
        return [target for chain in self.chains.values() for target in chain]

    def bind(self) -> Callable[[Call, Handler], Any]:
        chains: dict[str, Chain] = {}
        judges = self.when is not None or self.safety

        async def fallback(call: Call, call_next: Handler) -> Any:
            chain = chains.get(call.model)
            if chain is None:
                if len(chains) > 1024:
                    chains.clear()
                chain = chains[call.model] = self._chain_for(call.model)
            if call.tried:
                chain = tuple(each for each in chain if not _is_one_of(each, call.tried))
            if call.route.format.embedding:  # Another model's vectors would not compare.
                chain = tuple(each for each in chain if _same_model(each, call.model))
            if not chain:
                return await call_next(call)
            since = len(call.record.attempts)
            try:
                reply = await call_next(_leaving_time(call))
            except Exception as error:
                outcome: Any = error
            else:
                if not judges or (outcome := await self._objection(call, reply)) is None:
                    return reply
                return await _Walk(self, call, chain, since).after_reply(reply, outcome, call_next)
            try:
                return await _Walk(self, call, chain, since).after_error(outcome, call_next)
            finally:
                del outcome

        return fallback

    def _chain_for(self, model: str) -> Chain:
        chain = self.chains.get(bare_name(model), self.chains.get(_ANY_MODEL, ()))
        return tuple(each for each in chain if not _is_one_of(each, frozenset([model])))

    async def _objection(self, call: Call, reply: Any) -> FallbackReason | None:
        if call.stream or call.record.streaming:
            return None
        filtered = call.record.finish_reason == "content_filter"
        if (filtered and self.safety) or (
            self.when and await call.port.result(self.when(call.route.parsed(reply)))
        ):
            return "safety" if filtered else "quality_fail"
        return None


class _Walk:
    """One call's way down a chain, after its first model has let it down."""

    def __init__(self, layer: Fallback, call: Call, chain: Chain, since: int) -> None:
        self._layer, self._call, self._chain, self._since = layer, call, chain, since
        self._reply = _NO_REPLY
        self._error: Exception | None = None
        self._failure: Failure | None = None
        self._failed = call

    async def after_reply(self, reply: Any, reason: FallbackReason, call_next: Handler) -> Any:
        self._reply = reply
        return await self._go_on(reason, call_next)

    async def after_error(self, error: Exception, call_next: Handler) -> Any:
        if not self._moves_on(self._call, error):
            raise error
        assert self._failure is not None
        return await self._go_on(self._failure.treatment.reason, call_next)

    async def _go_on(self, reason: FallbackReason, call_next: Handler) -> Any:
        call, record = self._call, self._call.record
        for candidate, is_last in self._candidates():
            if call.clock.monotonic() >= call.deadline:
                break
            record.fallback_reason = record.fallback_reason or reason
            try:
                reply = await call_next(candidate if is_last else _leaving_time(candidate))
            except Exception as error:
                if not self._moves_on(candidate, error):
                    break
            else:
                self._reply, self._failure = reply, None
                if is_last or await self._layer._objection(candidate, reply) is None:
                    break
        try:
            if self._reply is not _NO_REPLY or self._error is None:
                return self._reply  # A reply that was paid for is better than an error.
            raise self._error
        finally:
            self._error = None

    def _moves_on(self, call: Call, error: Exception) -> bool:
        failure = call.failure(error)
        self._error, self._failure, self._failed = error, failure, call
        return (
            failure.treatment.fall_back
            or (failure.kind == "content_filter" and self._layer.safety)
            or (failure.kind == "refused_price" and call is not self._call)
        )

    def _candidates(self) -> Iterator[tuple[Call, bool]]:
        call, waiting = self._call, list(self._chain)
        put_off: set[Target] = set()
        while waiting:
            target = waiting.pop(0)
            tried = call.tried | {each.model for each in call.record.attempts[self._since :]}
            tried |= {name for at, name in call.progress.targets if at >= self._since}
            if _is_one_of(target, tried | call.progress.tried_inside):
                continue
            try:
                candidate = call.route.retarget(call, target).replace(target=target, tried=tried)
                self._check_helps(candidate)
            except UnsuitableTargetError as unsuitable:
                self._note_skipped(target, unsuitable)
                continue
            # An account that cannot pay for one model is the last hope for another.
            out_of_credit = self._failure is not None and self._failure.kind == "billing"
            if out_of_credit and waiting and target not in put_off and self._same_key(candidate):
                put_off.add(target)
                waiting.append(target)
            else:
                call.progress.targets += ((len(call.record.attempts), _name(target)),)
                yield candidate, not waiting

    def _same_key(self, candidate: Call) -> bool:
        failed, route = self._failed.route, candidate.route
        same = (failed.endpoint, failed.credential) == (route.endpoint, route.credential)
        return same and bool(route.credential)

    def _check_helps(self, candidate: Call) -> None:
        kind = self._failure.kind if self._failure else None
        if kind == "auth" and self._same_key(candidate):
            raise UnsuitableTargetError("it would use the credential that was rejected")
        if kind == "context_length" and 0 < _window(candidate) <= _window(self._failed):
            raise UnsuitableTargetError("its context window is no larger")

    def _note_skipped(self, target: Target, unsuitable: UnsuitableTargetError) -> None:
        call = self._call
        attempt = AttemptRecord(target.model, "", "", call.clock.time())
        mark_failed(attempt, unsuitable, Failure("refused_unsuitable"))
        call.record.attempts.append(attempt)


def _leaving_time(call: Call) -> Call:
    """The call as it is made while a fallback remains: with half the time left."""
    inner = call.replace(has_fallback=True)
    if call.deadline != inf and call.attempt_timeout == inf:
        now = call.clock.monotonic()
        inner.share = (
            now + ((call.share if call.share < call.deadline else call.deadline) - now) / 2
        )
    return inner


def _window(call: Call) -> int:
    rates = call.prices.rates(call.route.provider, call.model, call.clock.time())
    return (rates and rates.context_window) or 0


def _same_model(target: Target, model: str) -> bool:
    return bare_name(target.model) == bare_name(model)


def _name(target: Target) -> str:
    """Equal for targets that would get the same request."""
    if target.client is None and not target.params:
        return target.model
    return f"{target.model} {id(target.client)} {target.params}"


def _is_one_of(target: Target, names: frozenset[str]) -> bool:
    return _name(target) in names


def _chain(choices: Any) -> Chain:
    many = choices if isinstance(choices, list | tuple) else [choices]
    return tuple(each if isinstance(each, Target) else Target(each) for each in many)
