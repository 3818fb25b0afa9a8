"""One model's rates at one time, as whole attodollars, and the arithmetic on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Final

from budgets.money import to_attos
from budgets.usage import Usage

_MAX_SHEETS: Final = 32


@dataclass(frozen=True, slots=True)
class Row:
    """Attodollars for one token of each kind, one search and one request."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    long_cache_write: int
    input_audio: int
    cached_audio: int
    input_image: int
    input_video: int
    reasoning: int
    output_audio: int
    output_image: int
    output_video: int
    web_search: int
    file_search: int
    request: int

    @classmethod
    def of(cls, listed: Mapping[str, Decimal]) -> "Row":
        """From USD per million tokens and per thousand of the rest. A kind of token with no
        price of its own costs what the wider kind does."""
        rates = {
            kind: -(-to_attos(price) // (1000 if kind in FEES else 1_000_000))
            for kind, price in listed.items()
        }
        if "input_audio" in rates and "cache_read" not in rates:
            rates.setdefault("cached_audio", rates["input_audio"])
        for kind in ("input", "output", *FEES):
            rates.setdefault(kind, 0)
        for kind, wider in WIDER.items():
            rates.setdefault(kind, rates[wider])
        return cls(**rates)


FEES: Final = ("web_search", "file_search", "request")
WIDER: Final = {
    "cache_read": "input",
    "cache_write": "input",
    "long_cache_write": "cache_write",
    "input_audio": "input",
    "cached_audio": "cache_read",
    "input_image": "input",
    "input_video": "input",
    "reasoning": "output",
    "output_audio": "output",
    "output_image": "output",
    "output_video": "output",
}

Sheet = tuple[tuple[int, Row], ...]
"""Rows by the number of input tokens above which each prices the whole request, highest first."""


class Rates:
    """Prices usage. `sheet_for` gives the rows of a service tier and region."""

    __slots__ = ("_other", "_sheet_for", "_sheets", "context_window", "source", "standard")

    def __init__(
        self,
        sheet_for: Callable[[str | None, str | None], Sheet],
        source: str,
        context_window: int | None = None,
        other: Callable[[str], "Rates | None"] = lambda model: None,
    ) -> None:
        self.source = source
        self.context_window = context_window
        self.standard = sheet_for(None, None)
        self._sheet_for = sheet_for
        self._sheets: dict[tuple[str | None, str | None], Sheet] = {}
        self._other = other

    def cost(self, usage: Usage) -> tuple[int, int]:
        """Attodollars for the input, fees included, and for the output."""
        row = self._row(usage)
        plain, plain_output = row.input, row.output
        # Each total is priced at the plain rate, and each part then adds its difference.
        cost_in = usage.input_tokens * plain + row.request
        cost_out = usage.output_tokens * plain_output
        if usage.cached_tokens:
            cost_in += usage.cached_tokens * (row.cache_read - plain)
        if usage.cache_write_tokens:
            cost_in += usage.cache_write_tokens * (row.cache_write - plain)
            cost_in += usage.long_cache_write_tokens * (row.long_cache_write - row.cache_write)
        if usage.input_audio_tokens or usage.input_image_tokens or usage.input_video_tokens:
            audio = row.input_audio - plain
            cost_in += usage.input_audio_tokens * audio
            cost_in += usage.cached_audio_tokens * (row.cached_audio - row.cache_read - audio)
            cost_in += usage.input_image_tokens * (row.input_image - plain)
            cost_in += usage.input_video_tokens * (row.input_video - plain)
            cost_in = max(cost_in, 0)
        if usage.reasoning_tokens:
            cost_out += usage.reasoning_tokens * (row.reasoning - plain_output)
        if usage.output_audio_tokens or usage.output_image_tokens or usage.output_video_tokens:
            cost_out += usage.output_audio_tokens * (row.output_audio - plain_output)
            cost_out += usage.output_image_tokens * (row.output_image - plain_output)
            cost_out += usage.output_video_tokens * (row.output_video - plain_output)
        if usage.web_searches or usage.file_searches:
            cost_in += usage.web_searches * row.web_search + usage.file_searches * row.file_search
        for model, extra in usage.extras:
            extra_in, extra_out = self._rates_of(model).cost(extra)
            cost_in += extra_in
            cost_out += extra_out
        if usage.cost is None:
            return cost_in, cost_out
        stated = to_attos(usage.cost)
        share = stated * cost_out // (cost_in + cost_out) if cost_out else 0
        return stated - share, share

    def ceiling(self, most: Usage) -> tuple[int, int]:
        """The most that the input can cost, fees included, and that each output token can.

        Every token is taken to be of the dearest kind that `most` names.
        """
        if most.cost is not None:
            return to_attos(most.cost), 0
        row = self._row(most)
        each_in, each_out, fees = row.input, row.output, row.request
        if most.cache_write_tokens and row.cache_write > each_in:
            each_in = row.cache_write
        if most.long_cache_write_tokens:
            each_in = max(each_in, row.long_cache_write)
        if most.cached_tokens:
            each_in = max(each_in, row.cache_read)
        if most.input_audio_tokens:
            each_in = max(each_in, row.input_audio)
        if most.input_image_tokens:
            each_in = max(each_in, row.input_image)
        if most.input_video_tokens:
            each_in = max(each_in, row.input_video)
        if row.reasoning > each_out:  # no request can rule reasoning out
            each_out = row.reasoning
        if most.output_audio_tokens:
            each_out = max(each_out, row.output_audio)
        if most.output_image_tokens:
            each_out = max(each_out, row.output_image)
        if most.output_video_tokens:
            each_out = max(each_out, row.output_video)
        if most.web_searches or most.file_searches:
            fees += most.web_searches * row.web_search + most.file_searches * row.file_search
        for model, extra in most.extras:
            fees += sum(self._rates_of(model).cost(extra))
        return most.input_tokens * each_in + fees, each_out

    def sheet(self, service_tier: str | None, region: str | None = None) -> Sheet:
        key = (service_tier, region)
        sheet = self._sheets.get(key)
        if sheet is None:
            sheet = self._sheet_for(service_tier, region)
            if len(self._sheets) < _MAX_SHEETS:
                self._sheets[key] = sheet
        return sheet

    def _row(self, usage: Usage) -> Row:
        tier, region = usage.service_tier, usage.region
        for above, row in self.sheet(tier, region) if tier or region else self.standard:
            if usage.input_tokens > above:
                return row
        return row

    def _rates_of(self, model: str | None) -> "Rates":
        return (self._other(model) if model else None) or self


FREE: Final = Rates(
    lambda tier, region: ((0, Row.of({})),), "free: Ollama runs on your own machine"
)
"""Costs nothing but what a usage itself states."""
