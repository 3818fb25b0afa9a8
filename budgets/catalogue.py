"""Finds models in genai-prices, which is imported on first use, and turns its prices into rates."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Context, Decimal
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Final
from urllib.parse import urlsplit

from budgets.names import CATALOGUE_IDS, prefix_of, spellings, usual_name
from budgets.rates import FEES, Rates, Row, Sheet

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

_DAY: Final = 86_400
_EXACT: Final = Context(prec=60)
_KINDS: Final = {
    "input_mtok": "input",
    "output_mtok": "output",
    "cache_read_mtok": "cache_read",
    "cache_write_mtok": "cache_write",
    "cache_write_1h_mtok": "long_cache_write",
    "input_audio_mtok": "input_audio",
    "cache_audio_read_mtok": "cached_audio",
    "input_image_mtok": "input_image",
    "input_video_mtok": "input_video",
    "output_reasoning_mtok": "reasoning",
    "output_audio_mtok": "output_audio",
    "output_image_mtok": "output_image",
    "output_video_mtok": "output_video",
    "web_searches_kcount": "web_search",
    "storage_searches_kcount": "file_search",
    "requests_kcount": "request",
}
# Two charges that genai-prices leaves out. The factors are those of litellm's price list.
_OPENAI_LONG_WRITE: Final = 2
_ANTHROPIC_US_ONLY: Final = Decimal("1.1")
# Regional and second addresses, which the catalogue's patterns miss.
_DOMAINS: Final = {
    ".api.openai.com": "openai",
    ".openrouter.ai": "openrouter",
    ".together.ai": "together_ai",
}
_BEDROCK_ID: Final = re.compile(r"(^|/)([a-z-]+\.){1,2}[a-z]")


@cache
def _snapshot_getter() -> Callable[[], "DataSnapshot"]:
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot


def snapshot() -> "DataSnapshot":
    """The price list in force: another object after each refresh by genai-prices' updater."""
    return _snapshot_getter()()


@dataclass(frozen=True, slots=True)
class Listing:
    """A model as one provider sells it."""

    seller: "Provider"
    model: "ModelInfo"

    def rates(self, now: float) -> Rates | None:
        """None for a model that is sold by the minute, page or image, or that lists no price."""
        when = datetime.fromtimestamp(now, UTC)
        prices = self.model.get_prices(when)
        if prices.input_mtok is None and not self.model.id.endswith(":free"):
            return None

        def other(model: str) -> Rates | None:
            listing = find(self.seller.id, model)
            return listing.rates(now) if listing else None

        origin = "refreshed" if snapshot().from_auto_update else "bundled"
        source = f"genai-prices ({origin}): {self.seller.id}/{self.model.id}"
        return Rates(partial(self._sheet, when), source, self.model.context_window, other)

    def steady(self, now: float) -> tuple[float, float]:
        """A span of time around `now` in which the prices stay as they are."""
        midnight = now - now % _DAY
        edges = [midnight, midnight + _DAY]
        dated = self.model.prices if isinstance(self.model.prices, list) else []
        for price in (*dated, *(self.model.price_variants or ())):
            for name in ("start_time", "end_time"):
                if clock := getattr(getattr(price, "constraint", None), name, None):
                    moment = datetime.combine(date(1970, 1, 1), clock, clock.tzinfo or UTC)
                    edges.append(midnight + moment.timestamp() % _DAY)
        return max(e for e in edges if e <= now), min(e for e in edges if e > now)

    def service_tiers(self) -> list[str]:
        variants = self.model.price_variants or ()
        named = (v.when.get(key) for v in variants for key in _context(""))
        return [tier for tier in dict.fromkeys(named) if tier]

    def _sheet(self, when: datetime, service_tier: str | None, region: str | None) -> Sheet:
        prices = vars(self.model.get_prices(when, _context(service_tier) if service_tier else None))
        listed = {_KINDS[key]: p for key, p in prices.items() if key in _KINDS and p is not None}
        starts = {tier.start for price in listed.values() for tier in getattr(price, "tiers", ())}
        sheet = []
        for start in sorted(starts | {0}, reverse=True):
            row = {kind: _price_above(start, price) for kind, price in listed.items()}
            if "gpt-" in self.model.id and "cache_write" in row:
                long_write = _EXACT.multiply(row["cache_write"], _OPENAI_LONG_WRITE)
                row.setdefault("long_cache_write", long_write)
            if region == "us" and self.model.id.startswith("claude"):
                for kind in row.keys() - FEES:
                    row[kind] = _EXACT.multiply(row[kind], _ANTHROPIC_US_ONLY)
            sheet.append((start, Row.of(row)))
        return tuple(sheet)


def _context(service_tier: str) -> dict[str, str]:
    """The catalogue files service tiers under three names, whose values do not clash."""
    return dict.fromkeys(("service_tier", "speed", "processing"), service_tier)


def _price_above(start: int, price: object) -> Decimal:
    if isinstance(price, Decimal):
        return price
    reached = [tier.price for tier in price.tiers if tier.start <= start]  # type: ignore[attr-defined]
    return reached[-1] if reached else price.base  # type: ignore[attr-defined,no-any-return]


def find(provider: str, model: str) -> Listing | None:
    """The model as `provider` sells it or, for an unknown seller, as its maker does."""
    providers = snapshot().providers
    if not _seller(provider):
        provider = prefix_of(model) or provider_at(f"https://{provider}/") or provider
    seller = _seller(provider)
    for name in spellings(provider, model):
        for candidate in [seller] if seller else _makers(name.lower()):
            if found := candidate.find_model(name, all_providers=providers):
                return Listing(candidate, found)
    maker, _, name = model.removeprefix("openrouter/").partition("/")
    if provider == "openrouter" and maker in ("anthropic", "openai", "google"):
        return find(maker, name.removesuffix(":online"))  # it passes these makers' prices on
    return None


def _seller(provider: str) -> "Provider | None":
    wanted = CATALOGUE_IDS.get(provider, provider)
    return next((seller for seller in snapshot().providers if seller.id == wanted), None)


def _makers(name: str) -> Iterator["Provider"]:
    if _BEDROCK_ID.search(name) and (bedrock := _seller("bedrock")):
        yield bedrock
    for maker in snapshot().providers:
        if maker.model_match and maker.model_match.is_match(name):
            yield maker
    if openai := _seller("openai"):  # many of its names follow no pattern
        yield openai


@lru_cache(maxsize=4096)
def provider_of(model: str) -> str:
    """Who serves a model that is asked for by this name alone, or ""."""
    if prefix := prefix_of(model):
        return prefix
    listing = find("", model)
    return usual_name(listing.seller.id) if listing else ""


@lru_cache(maxsize=1024)
def provider_at(base_url: str) -> str:
    """Who serves this address, or "" for a gateway, a proxy or any other unknown server."""
    try:
        url = urlsplit(base_url)
        host, port = url.hostname or "", url.port
    except ValueError:
        return ""
    if port == 11434:
        return "ollama"
    if url.scheme != "https" or not host:
        return ""
    if re.search(r"aiplatform\.([a-z]+\.rep\.)?googleapis\.com$", host):
        return "vertex_ai"
    if re.search(r"(^|\.)bedrock-[a-z.0-9-]+\.(amazonaws\.com|api\.aws)$", host):
        return "bedrock"
    for domain, provider in _DOMAINS.items():
        if host.endswith(domain):
            return provider
    address = f"https://{host}{url.path or '/'}"
    sellers = (s for s in snapshot().providers if re.match(s.api_pattern, address))
    return next((usual_name(seller.id) for seller in sellers), "")
