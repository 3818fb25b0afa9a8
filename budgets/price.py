"""A price that the user states."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal

from budgets.money import Amount, usd
from budgets.rates import FEES, Rates, Row


@dataclass(frozen=True, kw_only=True, slots=True)
class Price:
    """USD per million tokens. A kind of token that is left out costs `input` or `output`."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    long_cache_write: Amount | None = None
    """For writes that are kept for longer. Left out, it equals `cache_write`."""
    input_audio: Amount | None = None
    output_audio: Amount | None = None
    input_image: Amount | None = None
    output_image: Amount | None = None
    web_search: Amount | None = None
    """USD per thousand searches."""
    file_search: Amount | None = None
    """USD per thousand searches."""
    request: Amount | None = None
    """USD per thousand requests."""
    above: Mapping[int, "Price"] = field(default_factory=dict, hash=False)
    """The price of the whole request once it has more than so many input tokens."""

    def __post_init__(self) -> None:
        for kind, amount in self._listed().items():
            object.__setattr__(self, kind, amount)
        example = "such as above={200_000: Price(input=2, output=4)}"
        if not isinstance(self.above, Mapping):
            raise ValueError(f"Price above must be a mapping, {example}")
        tiers = {start: as_price(price) for start, price in self.above.items()}
        for start, price in tiers.items():
            if type(start) is not int or start <= 0 or price.above:
                raise ValueError(f"Price above must map token counts to plain prices, {example}")
        object.__setattr__(self, "above", tiers)

    def __repr__(self) -> str:
        options = [f"{kind}={amount}" for kind, amount in self._listed().items()]
        return f"Price({', '.join([*options, f'above={self.above}'] if self.above else options)})"

    def rates(self, source: str) -> Rates:
        own = self._listed()
        fees = {kind: own[kind] for kind in FEES if kind in own}
        tiers = sorted({0: self, **self.above}.items(), reverse=True)
        sheet = tuple((start, Row.of(fees | price._listed())) for start, price in tiers)
        return Rates(lambda service_tier, region: sheet, source)

    def _listed(self) -> dict[str, Decimal]:
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "above"}
        return {
            kind: usd(amount, f"Price {kind}")
            for kind, amount in given.items()
            if amount is not None or kind in ("input", "output")
        }


def as_price(value: object) -> Price:
    """A `Price`, or its options as a configuration file gives them."""
    if isinstance(value, Mapping):
        return Price(**value)
    if not isinstance(value, Price):
        raise ValueError(f"expected a price such as Price(input=1, output=2), not {value!r}")
    return value
