"""Finds the rates of a call: in the user's prices first, then in the catalogue."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from math import inf
from time import time
from typing import Final, NamedTuple

from budgets.catalogue import Listing, find, provider_at, provider_of, snapshot
from budgets.money import from_attos
from budgets.names import OLLAMA, bare_name, prefix_of
from budgets.output_limits import max_output, output_limits
from budgets.price import Price, as_price
from budgets.rates import FEES, FREE, WIDER, Rates, Row

__all__ = [
    "FREE",
    "Description",
    "Price",
    "Prices",
    "Rates",
    "bare_name",
    "max_output",
    "provider_at",
    "provider_of",
]

_MAX_CACHED: Final = 4096


class _Found(NamedTuple):
    rates: Rates | None
    since: float = -inf
    until: float = inf
    catalogue: object = None
    """The price list that was consulted, if any."""
    listing: Listing | None = None


@dataclass(frozen=True, slots=True)
class Description:
    """A model's rates, for people."""

    model: str
    source: str
    context_window: int | None
    max_output: int | None
    rates: dict[str, dict[str, Decimal]]
    """By condition ("standard", "flex, above 272,000 input tokens") and then by kind: USD per
    million tokens, or per thousand for `web_search`, `file_search` and `request`."""


class Prices:
    """The user's prices laid over the catalogue's."""

    def __init__(self, user: Mapping[str, Price | str] | None = None) -> None:
        if not isinstance(user, Mapping | None):
            raise ValueError('prices must be a mapping: {"my-model": Price(input=1, output=2)}')
        self._user: dict[str, Rates | str] = {}
        self._found: dict[tuple[str, str, str | None], _Found] = {}
        for name, entry in (user or {}).items():
            if not isinstance(name, str):
                raise ValueError(f"the keys of prices must be model names, not {name!r}")
            source = f"your prices: {name}"
            self._user[name] = entry if isinstance(entry, str) else as_price(entry).rates(source)
        for name, target in self._user.items():
            if isinstance(target, str) and self.rates("", name, time()) is None:
                raise ValueError(
                    f"prices says to price {name!r} as {target!r}, which has no known price. "
                    'Name it with its provider, as in "azure/gpt-4o", '
                    "or give Price(input=..., output=...) in USD per million tokens."
                )

    def rates(
        self, provider: str, model: str, now: float, answered: str | None = None
    ) -> Rates | None:
        """The rates at `now`, or None if unpriced. `answered` is the name in the reply."""
        key = (provider, model, answered)
        found = self._found.get(key)
        if found is not None:
            rates, since, until, catalogue, _ = found
            if since <= now < until and (catalogue is None or catalogue is snapshot()):
                return rates
        if len(self._found) >= _MAX_CACHED:
            self._found.clear()
        found = self._found[key] = self._find(provider, model, now, answered)
        return found.rates

    def max_output(self, provider: str, model: str) -> int | None:
        """The model's output limit, or that of the model which it is priced as."""
        entry = self._entry(provider, model) if self._user else None
        if isinstance(entry, str):
            return max_output(prefix_of(entry) or provider, entry)
        return max_output(provider, model)

    @staticmethod
    def warm() -> None:
        """Load the catalogue and the output limits, so that the first call need not."""
        snapshot()
        output_limits()

    def describe(self, model: str, now: float | None = None) -> Description | None:
        """The rates of a model and where they come from, or None if it is unpriced."""
        provider = prefix_of(model)
        rates, *_, listing = self._find(provider, model, time() if now is None else now, None)
        if rates is None:
            return None
        sheets = {"standard": rates.standard, "US only": rates.sheet(None, "us")}
        sheets |= {tier: rates.sheet(tier) for tier in (listing.service_tiers() if listing else ())}
        table = {
            f"{name}, above {above:,} input tokens" if above else name: _in_dollars(row)
            for name, sheet in sheets.items()
            if name == "standard" or sheet != rates.standard
            for above, row in reversed(sheet)
        }
        limit = self.max_output(provider, model)
        return Description(model, rates.source, rates.context_window, limit, table)

    def _entry(self, provider: str, model: str) -> Rates | str | None:
        bare = bare_name(model)
        names = (model, f"{provider}/{bare}", bare)
        return next((self._user[name] for name in names if name in self._user), None)

    def _find(self, provider: str, model: str, now: float, answered: str | None) -> _Found:
        names = [answered, model] if answered else [model]
        entry = self._entry(provider, model) or self._entry(provider, names[0])
        if isinstance(entry, str) and isinstance(self._user.get(entry), Rates):
            entry = self._user[entry]
        if isinstance(entry, Rates):
            return _Found(entry)
        if prefix_of(entry or model) in OLLAMA or (provider in OLLAMA and not entry):
            return _Found(FREE)
        if entry:
            return _listed([(prefix_of(entry) or provider, entry), ("", entry)], now)
        first = _listed([(provider, model)], now)
        seller = first.listing.seller.id if first.listing else provider
        # Bedrock's replies leave out the routing prefix, on which the price depends.
        if not answered or (seller == "aws" and first.rates):
            return first
        return _listed([(seller, answered), (provider, answered), (provider, model)], now)


def _listed(names: list[tuple[str, str]], now: float) -> _Found:
    """The first of these providers and models that the catalogue prices."""
    catalogue = snapshot()
    since, until = -inf, inf
    for provider, model in names:
        if listing := find(provider, model):
            start, end = listing.steady(now)
            since, until = max(since, start), min(until, end)
            if rates := listing.rates(now):
                return _Found(rates, since, until, catalogue, listing)
    return _Found(None, since, until, catalogue)


def _in_dollars(row: Row) -> dict[str, Decimal]:
    """The plain rates, and those that differ from them."""
    kinds = [kind for kind, wider in WIDER.items() if getattr(row, kind) != getattr(row, wider)]
    tokens = {kind: from_attos(getattr(row, kind) * 10**6) for kind in ("input", "output", *kinds)}
    return tokens | {fee: from_attos(getattr(row, fee) * 1000) for fee in FEES if getattr(row, fee)}
