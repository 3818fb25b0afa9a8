"""What a request used, in one shape for every provider."""

from dataclasses import dataclass
from decimal import Decimal


@dataclass(slots=True)
class Usage:
    """Token counts. `input_tokens` and `output_tokens` are totals; the rest are parts of them."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: Decimal | None = None
    """USD, when the provider or the user states it. It wins over our own pricing."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens
