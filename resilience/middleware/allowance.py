"""Keeps retries from multiplying the load on a provider that is down."""

_RESERVE = 10.0
"""How many calls may retry in a burst, whatever the share."""
_REFILL_PER_SECOND = 1.0
_MAX_MODELS = 1024


class Allowance:
    """For each model, in this process: every call earns `share` of the right to retry."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._calls: dict[str, int] = {}
        self._balances: dict[str, tuple[float, float]] = {}

    def count(self, model: str) -> None:
        """A call's first attempt has ended."""
        if len(self._calls) > _MAX_MODELS:
            self._calls.clear()
            self._balances.clear()
        self._calls[model] = self._calls.get(model, 0) + 1

    def refund(self, model: str) -> None:
        """A retry succeeded, so this is no outage."""
        if known := self._balances.get(model):
            self._balances[model] = (known[0] + 1, known[1])

    def take(self, model: str, now: float) -> bool:
        balance, then = self._balances.get(model, (_RESERVE, now))
        earned = self._calls.pop(model, 0) * self._share + (now - then) * _REFILL_PER_SECOND
        balance = min(balance + earned, _RESERVE)
        allowed = balance > 1 - 1e-9
        self._balances[model] = (balance - allowed, now)
        return allowed
