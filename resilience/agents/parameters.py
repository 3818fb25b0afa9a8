"""An agent's typed parameters, and the prompt templates that they fill."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, get_origin, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from budgets.options import suggest
from resilience.agents.errors import InputError

# Only a name in braces is a blank, so JSON in a prompt needs no escapes.
_BLANK = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|\{([A-Za-z_]\w*)\}")


class Parameters:
    """The annotated attributes of an agent's class and of its bases."""

    def __init__(self, agent: type, settings: Collection[str]) -> None:
        self.owner = agent.__name__
        hints = {
            name: hint
            for name, hint in get_type_hints(agent, include_extras=True).items()
            if not (name in settings or name[0] == "_" or ClassVar in (hint, get_origin(hint)))
        }
        # Aliases leave a parameter free to have any name, such as one of a pydantic method.
        fields: dict[str, Any] = {
            f"of_{name}": (Annotated[hint, Field(alias=name)], getattr(agent, name, ...))
            for name, hint in hints.items()
        }
        config = ConfigDict(arbitrary_types_allowed=True)
        self._model = create_model(self.owner, __config__=config, **fields)
        self.names = list(hints)
        checks = self._model.model_fields
        self.required = [name for name in hints if checks[f"of_{name}"].is_required()]

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name not in self.names:
                raise self.unknown(name)
        try:
            values = self._model.model_validate(given)
        except ValidationError as invalid:
            if missing := [name for name in self.required if name not in given]:
                raise self.missing(missing) from None
            raise InputError(f"{self.owner}: the parameter {problems(invalid)}.") from None
        return dict(zip(self.names, values.__dict__.values(), strict=True))

    def unknown(self, name: str) -> InputError:
        advice = suggest(name, self.names) if self.names else "It has none."
        return InputError(f"{self.owner} has no parameter {name!r}. {advice}")

    def missing(self, names: list[str], context: str = "") -> InputError:
        noun = "parameters" if names[1:] else "parameter"
        return InputError(f"{self.owner} needs the {noun} {', '.join(map(repr, names))}{context}.")

    def check_template(self, template: str, setting: str) -> None:
        for _, name in _BLANK.findall(template):
            if name and name not in self.names:
                raise InputError(
                    f"{self.owner}.{setting} has the blank {{{name}}}, which is no parameter. "
                    f"Declare it, as in `{name}: str`, or write {{{{{name}}}}} to keep the braces."
                )


def filled(template: str, values: Mapping[str, Any]) -> str:
    """Values go in as they are: braces in them are never read as blanks."""
    return _BLANK.sub(lambda blank: blank[1] or str(values[blank[2]]), template)


def problems(invalid: ValidationError) -> str:
    """Where a value is wrong and how, without the value."""
    found = invalid.errors(include_input=False)[:3]
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'all'!r}: {e['msg']}" for e in found)
