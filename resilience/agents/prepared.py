"""An agent's class joined to a stack: all that is the same for each of its calls."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ValidationError

from budgets.options import OptionError
from budgets.prices import bare_name
from resilience.agents.errors import InputError
from resilience.agents.settings import AgentSettings
from resilience.core.errors import UnsuitableTargetError
from resilience.middleware.fallback import Fallback
from resilience.middleware.retry import Retry
from resilience.stack import Stack

_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)
_USUAL_ATTEMPTS = 3


def checked_settings(owner: str, given: Mapping[str, Any]) -> AgentSettings:
    try:
        return AgentSettings(**given)
    except OptionError as error:
        raise InputError(str(error).replace(AgentSettings.__name__, owner)) from None


def text_of(reply: Any) -> str:
    return (reply.choices[0].message.content if reply.choices else None) or ""


class Prepared:
    def __init__(
        self,
        name: str,
        base: Stack,
        declared: Mapping[str, Any],
        schema: type[BaseModel] | None,
        own_key: bool,
    ) -> None:
        defaults = checked_settings("agent_defaults", base.agent_defaults)
        params = {**defaults.params, **declared.get("params", {})}
        settings = checked_settings(name, {**base.agent_defaults, **declared, "params": params})
        if settings.model is None:
            raise InputError(f"{name} has no model. Set `model`, or the stack's agent_defaults.")
        self.model, self.schema = settings.model, schema
        self.labels: dict[str, Any] = {"agent": name, "version": settings.version}
        try:
            self.request = settings.request(schema)
        except (UnsuitableTargetError, ValueError):
            raise InputError(
                f"{name}.client must be an OpenAI, Azure OpenAI, Anthropic or Gemini API client "
                "that has a key, and that no stack has wrapped."
            ) from None
        fits = self._fits if schema else None
        self.stack = base.with_layers(*settings.layers(base.layers, fits, own_key))

    def parse(self, text: str) -> Any:
        if self.schema is None:
            return text
        fenced = _FENCED.fullmatch(text)
        return self.schema.model_validate_json(fenced[1] if fenced else text)

    def _fits(self, reply: Any) -> bool:
        try:
            self.parse(text_of(reply))
        except ValidationError:
            return False
        return True

    def quotes(self, messages: list[Any]) -> tuple[Decimal | None, Decimal | None]:
        """The most that one request could cost, and the most for all retries and fallbacks."""
        costs, attempts = [self.stack.quote(self.model, messages, **self.request)], _USUAL_ATTEMPTS
        for layer in self.stack.layers:
            if isinstance(layer, Retry):
                attempts = layer.attempts
            elif isinstance(layer, Fallback):
                costs += (
                    self.stack.quote(each.model, messages, **self.request | dict(each.params or {}))
                    for each in layer.chains.get(bare_name(self.model), layer.chains.get("*", ()))
                )
        known = [cost for cost in costs if cost is not None]
        return costs[0], sum(known, Decimal()) * attempts if known == costs else None
