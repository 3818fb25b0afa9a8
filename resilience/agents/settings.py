"""What an agent may declare, and the layers that its stack has for it as a result."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, Field, InstanceOf, StrictBool, field_validator

from budgets.gate import Gate
from budgets.options import Options, Period
from resilience.agents.exchange import chosen_key, note_record, stream_to_callback, stream_unseen
from resilience.clients.litellm_access import access_of
from resilience.core.route import Target
from resilience.gates.breaker import Breaker
from resilience.middleware.cache import Cache
from resilience.middleware.fallback import Fallback
from resilience.middleware.retry import Retry
from resilience.middleware.timeout import Timeout
from resilience.stack import Stack

_ORDER = (Timeout, Cache, Fallback, Retry, Gate)

enclosing_stack: ContextVar[Stack | None] = ContextVar("resilience_workflow_stack", default=None)


def usual_stack() -> Stack:
    """For an agent or workflow that names none: its workflow's, or else the environment's."""
    return enclosing_stack.get() or _stack_for(*map(os.environ.get, _VARIABLES))


_VARIABLES = [f"RESILIENCE_{name}" for name in ("CONFIG", "STORE", "NAMESPACE", "HISTORY")]


@cache
def _stack_for(config: str | None, *_: str | None) -> Stack:
    return Stack.from_file(config) if config else Stack()


class AgentSettings(Options):
    """None leaves a layer as the stack has it."""

    model: Annotated[str, Field(min_length=1)] | None = None
    temperature: Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)] | None = None
    max_tokens: Annotated[int, Field(ge=1, strict=True)] | None = None
    client: Any = None
    params: Mapping[str, Any] = {}
    version: str | int | float | None = None
    timeout: Period | None = None
    total_timeout: Period | None = None
    cache: StrictBool | Period | InstanceOf[Cache] | None = None
    streaming: StrictBool = False
    retries: Annotated[int, Field(ge=0, lt=1000, strict=True)] | InstanceOf[Retry] | None = None
    fallback_models: Sequence[str | InstanceOf[Target]] | InstanceOf[Fallback] | None = None
    breaker: StrictBool | InstanceOf[Breaker] | None = None

    @field_validator("breaker", mode="before")
    @classmethod
    def _breaker_from_table(cls, given: Any) -> Any:
        return Breaker(**given) if isinstance(given, Mapping) else given

    @field_validator("params")
    @classmethod
    def _check_params(cls, params: Mapping[str, Any]) -> Mapping[str, Any]:
        if taken := params.keys() & {"model", "messages", "stream"}:
            raise ValueError(f"params cannot set {taken.pop()}, which the agent itself decides.")
        return params

    def request(self, schema: type[BaseModel] | None) -> dict[str, Any]:
        """The arguments for `stack.completion` besides the model and messages."""
        own = {
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "response_format": schema,
        }
        given = {name: value for name, value in own.items() if value is not None}
        _, access = access_of(Target(self.model or "", client=self.client))
        return {**access, **self.params, **given}

    def layers(
        self, inherited: Sequence[Any], fits: Callable[[Any], bool] | None, own_key: bool
    ) -> list[Any]:
        """The stack's layers with the agent's changes. `fits` checks a reply against its schema."""
        layers = list(inherited)
        changes: list[tuple[type, Callable[[Any], Any]]] = [
            (Timeout, self._timeout),
            (Cache, lambda old: _judging_cache(self._cache(old), fits, own_key)),
            (Fallback, lambda old: _judging_fallback(self._fallback(old), fits)),
            (Retry, self._retry),
            (Breaker, self._breaker),
        ]
        for kind, change in changes:
            old = next((each for each in layers if isinstance(each, kind)), None)
            new = change(old)
            if new is None:
                layers = [each for each in layers if not isinstance(each, kind)]
            elif old is None:
                layers.insert(_place(layers, kind), new)
            else:
                layers = [new if each is old else each for each in layers]
        layers.insert(_place(layers, Cache), stream_to_callback)
        if self.streaming:
            layers.insert(_place(layers, Fallback), stream_unseen)
        return [note_record, *layers]

    def _timeout(self, old: Timeout | None) -> Timeout | None:
        limits = {"attempt": self.timeout, "total": self.total_timeout}
        given = {name: limit for name, limit in limits.items() if limit is not None}
        return (old.changed if old else Timeout)(**given) if given else old

    def _cache(self, old: Cache | None) -> Cache | None:
        if isinstance(self.cache, float):
            return (old or Cache()).changed(ttl=self.cache)
        return _switched(self.cache, old, Cache)  # type: ignore[no-any-return]

    def _fallback(self, old: Fallback | None) -> Fallback | None:
        models = self.fallback_models
        if models is None or isinstance(models, Fallback):
            return models or old
        if not models:
            return None
        return Fallback(models, when=old.when, safety=old.safety) if old else Fallback(models)

    def _retry(self, old: Retry | None) -> Retry | None:
        if isinstance(self.retries, int):
            return (old or Retry()).changed(attempts=self.retries + 1)
        return self.retries or old

    def _breaker(self, old: Breaker | None) -> Any:
        return _switched(self.breaker, old, Breaker)


def _switched(setting: Any, old: Any, kind: type) -> Any:
    if setting is True:
        return old or kind()
    return old if setting is None else setting or None


def _place(layers: list[Any], kind: type) -> int:
    """Just outside the first layer that belongs inside this kind."""
    inside = _ORDER[_ORDER.index(kind) + 1 :] if kind in _ORDER else ()
    return next((at for at, each in enumerate(layers) if isinstance(each, inside)), len(layers))


def _judging_cache(
    layer: Cache | None, fits: Callable[[Any], bool] | None, own_key: bool
) -> Cache | None:
    if layer and fits:
        keep = layer.keep
        layer = layer.changed(keep=lambda reply: fits(reply) and (keep is None or keep(reply)))
    return layer.changed(key=chosen_key) if layer and own_key else layer


def _judging_fallback(
    layer: Fallback | None, fits: Callable[[Any], bool] | None
) -> Fallback | None:
    if layer is None or fits is None:
        return layer
    when = layer.when
    return Fallback(
        layer.chains,
        when=lambda reply: not fits(reply) or (when is not None and when(reply)),
        safety=layer.safety,
    )
