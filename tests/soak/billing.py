"""A provider that fails now and then, and keeps each worker's bill."""

import random
import threading
from collections import Counter
from decimal import Decimal

from resilience import Price
from resilience.testing import Reply

PRICES = {name: Price(input=10, output=50) for name in ("main", "spare")}
TOKENS = {"input_tokens": 50, "output_tokens": 10}
COST = Decimal("0.001")
"""Of every request that the provider bills."""


class Billing:
    """The fake provider's script. A prompt starts with the worker's name and the kind of call."""

    main_is_down = False

    def __init__(self, seed):
        self.whole = Counter()
        """By worker, the billed requests whose usage reaches the caller."""
        self.broken = Counter()
        """And those that are cut off or abandoned, which the caller has to estimate."""
        self._chance = random.Random(seed)
        self._lock = threading.Lock()

    def __call__(self, request):
        worker, kind, *_ = request.body["messages"][0]["content"].split()
        with self._lock:
            luck = self._chance.random()
            if luck < 0.02 or (self.main_is_down and request.model == "main"):
                return Reply(status=503)
            if luck < 0.021:
                return Reply(status=429, retry_after=0.01)
            if luck < 0.024:
                return Reply(reset=True)
            cut = luck < 0.03
            (self.broken if cut or kind == "abandoned" else self.whole)[worker] += 1
        return Reply(chunks=4, cut_after=2 if cut else None, **TOKENS)
