"""A config file as the arguments of `Stack`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from budgets.budget import Budget
from resilience.config import files
from resilience.config.problems import ConfigError
from resilience.config.sections import (
    DESTINATIONS,
    EXAMPLES,
    LAYERS,
    SETTINGS,
    alert,
    check_keys,
    checked_prices,
    listed,
    price,
)
from resilience.config.values import Environment, as_table, typed
from resilience.gates.rate_limit import RateLimit

T = TypeVar("T")

_KEYS = (*LAYERS, *SETTINGS, "prices", "alerts")
_OPTIONS = {"budget": Budget.LIMITS, "rate_limit": RateLimit.LIMITS, "alerts": (*DESTINATIONS,)}
_SQLITE = "sqlite:///"


def read_config(path: str | os.PathLike[str] | None = None) -> "Config":
    """The file at `path` or, with none, the one that RESILIENCE_CONFIG names."""
    path = path or os.environ.get("RESILIENCE_CONFIG")
    if not path:
        raise ConfigError("Name a config file, or set RESILIENCE_CONFIG to one.")
    return Config(Path(path).expanduser())


class Config(Mapping[str, Any]):
    """Maps "layers" and the names of `Stack`'s options to their values.

    Each is built when it is asked for, so that who needs only the store needs no Slack secret.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._environment = Environment()
        self._table = self.checked("", lambda: _top_level(files.load(path)))
        self._keys = {
            {"agents": "agent_defaults"}.get(key, key): key
            for key in ("layers", *self._table)
            if key not in LAYERS
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, name: str) -> Any:
        key = self._keys[name]
        if key == "layers":
            return self.layers()
        if key == "alerts":
            return self._each(key, alert)
        if key == "prices":
            entries = self.checked(key, lambda: as_table(self._table[key])).items()
            prices = {model: self._build(f"prices.{model}", price, each) for model, each in entries}
            return self.checked(key, lambda: checked_prices(prices))
        value = self._table[key]
        return self._build(key, lambda filled: SETTINGS[key](self._anchored(key, filled)), value)

    def layers(self, extra: Sequence[Any] = ()) -> list[Any]:
        """The file's layers and these, in order. A user's own go outermost."""
        found = [layer for key, make in LAYERS.items() for layer in self._each(key, make)]
        ranks = {key.title().replace("_", ""): rank for rank, key in enumerate(LAYERS)}

        def rank(layer: object) -> int:
            return max(ranks.get(kind.__name__, -1) for kind in type(layer).__mro__)

        return sorted([*extra, *found], key=rank)

    def checked(self, key: str, build: Callable[[], T]) -> T:
        """What `build` gives. Its complaint becomes a `ConfigError` about this key."""
        try:
            return build()
        except (ValueError, TypeError) as error:
            problem = str(error)
        stray = re.search(r"no (?:option|key) '(\w+)'", problem)
        if key and stray and stray[1] in _KEYS:
            problem = (
                f"{stray[1]!r} belongs at the top level. In TOML, that is above the first [table]."
            )
        # Raised out here, so that the first error, which may quote a secret, is not attached.
        place = f"{self.path}, in {key:.100}" if key else self.path
        raise ConfigError(f"{place}: {self._environment.hide(problem)}")

    def _each(self, key: str, make: Callable[[Any], T]) -> list[T]:
        """One table, a list of them, true for the defaults, or false for none."""
        given = self._table.get(key, False)
        switch = self._build(key, typed, given) if isinstance(given, str) else given
        if switch is False:
            return []
        if switch is True or given in ("", None):
            given = {}
        if key == "fallback":
            return [self._build(key, make, given)]
        if key == "alerts" and isinstance(given, dict) and given.keys() == DESTINATIONS.keys():
            given = [{kind: each} for kind, each in given.items()]
        example = f"{key} = {{ {EXAMPLES[key]} }}"
        several = isinstance(given, list)
        return [
            self._build(
                f"{key} number {number}" if several else key,
                lambda table: make(as_table(table, example)),
                each,
            )
            for number, each in enumerate(listed(given), 1)
        ]

    def _build(self, key: str, make: Callable[[Any], T], value: Any) -> T:
        return self.checked(key, lambda: make(self._environment.fill(value)))

    def _anchored(self, key: str, value: Any) -> Any:
        """A SQLite path counts from the file, so that all who read it find the same database."""
        if key == "history" and isinstance(value, dict) and "url" in value:
            return value | {"url": self._anchored(key, value["url"])}
        if isinstance(value, str) and value.startswith(_SQLITE):
            path = value.removeprefix(_SQLITE)
            if path and not path.startswith(("/", "~", ":")):
                return f"{_SQLITE}{self.path.absolute().parent / path}"
        return value

    def __repr__(self) -> str:
        return f"<Config {self.path}>"


def _top_level(table: dict[str, Any]) -> dict[str, Any]:
    if "layers" in table:
        raise ValueError(f"give each layer as a key of its own: {', '.join(LAYERS)}.")
    for key in table.keys() - {*_KEYS}:
        if section := next((name for name in _OPTIONS if key in _OPTIONS[name]), None):
            raise ValueError(f"{key!r} belongs inside `{section}`, not at the top level.")
    return check_keys(table, _KEYS)
