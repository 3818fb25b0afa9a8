"""`stack.limits`: sees and steers the fleet's rate limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from budgets.labels import as_labels, parse_scope, scope_text, unescape
from budgets.options import suggest
from budgets.setting import Whose
from budgets.threads import in_thread
from resilience.gates.plan import BREAKER_LUA
from resilience.gates.rate_limit import RateLimit
from resilience.store.base import lua
from resilience.store.steering import Steering

_LUA = BREAKER_LUA + lua("resilience.gates", "rate_limit") + lua("resilience.gates", "limits")
_PAGE = 100

Declaration = Mapping[str, Any]


@dataclass(frozen=True)
class LimitStatus:
    """One limit on one counter."""

    name: str
    """"rpm", "tpm", "input_tpm", "output_tpm" or "concurrent"."""
    scope: dict[str, str]
    """A value of "*" stands for each value that has no entry of its own."""
    endpoint: str | None
    limit: int | None
    """None if a function in the workers' code decides it."""
    used: int
    """In the last minute or, for "concurrent", now."""
    set_by_hand: bool
    varies: bool
    """Calls with other labels may have another limit on this counter."""


class Limits:
    """`**scope` is labels, such as `model="gpt-4o"`. Each method has an async form."""

    def __init__(self, store: Steering) -> None:
        self._store = store

    def status(self, **scope: object) -> list[LimitStatus]:
        """The limits that the workers declare, on each counter that is in use or set by hand."""
        labels, declared = as_labels(scope), self._declared()
        namespace = self._store.namespace
        live = [name.split() for name in namespace.scan(_LUA, "list")]
        by_hand = [name[5:] for name in namespace.hand_set("limits") if name.startswith("rate:")]
        found = []
        for each in declared:
            per, only = each["per"], each["only"]
            counters = [pair for pair in live if pair[0].startswith(f"{each['id']}:")]
            every = _scope(Whose({}, tuple(per)))
            idle = [every, *(text for text in by_hand if [*parse_scope(text)] == per)]
            if labels.keys() >= {*per}:
                idle = [scope_text({name: labels[name] for name in per})]
            busy = {text for _, text in counters}
            counters += [[f"{each['id']}:", text] for text in {*idle} - busy]
            found += self._read(
                each,
                [
                    pair
                    for pair in counters
                    if labels.items() <= (only | parse_scope(pair[1])).items()
                ],
            )
        return sorted(found, key=lambda each: (sorted(each.scope.items()), each.endpoint or ""))

    def set(
        self,
        *,
        per: str | Sequence[str] = (),
        reason: str | None = None,
        by: str | None = None,
        **given: object,
    ) -> dict[str, str]:
        """Set limits that win over the code's, as in `set(rpm=100, model="gpt-4o")`.

        They are for one scope or, with `per`, for each. Gives the scope that they were set for.
        """
        limits: dict[str, Any] = {n: given.pop(n) for n in RateLimit.LIMITS if n in given}
        checked = RateLimit(**limits)
        values = {name: getattr(checked, name) for name in limits}
        if not all(type(value) is int for value in values.values()):
            raise ValueError("A limit set by hand is a whole number. Use unset() to remove one.")
        whose = self._whose(Whose.read(given, per), must_exist=True)
        text = _scope(whose)
        self._write(text, self._set_by_hand(text) | values)
        self._store.namespace.log_change("limits set", f"{_text(values)} for {whose}", reason, by)
        return parse_scope(text)

    def unset(
        self,
        *names: str,
        per: str | Sequence[str] = (),
        reason: str | None = None,
        by: str | None = None,
        **scope: object,
    ) -> bool:
        """Go back to the code's limits: those named, or all. False if none was set by hand."""
        for name in {*names} - {*RateLimit.LIMITS}:
            raise ValueError(f"{name!r} is not a rate limit. {suggest(name, [*RateLimit.LIMITS])}")
        whose = self._whose(Whose.read(scope, per), must_exist=False)
        text = _scope(whose)
        before = self._set_by_hand(text)
        removed = [name for name in before if name in names or not names]
        if removed:
            self._write(text, {name: n for name, n in before.items() if name not in removed})
            target = f"{', '.join(removed)} for {whose}"
            self._store.namespace.log_change("limits unset", target, reason, by)
        return bool(removed)

    astatus = in_thread(status)
    aset = in_thread(set)
    aunset = in_thread(unset)

    def _declared(self) -> list[dict[str, Any]]:
        self._store.sync()
        return self._store.namespace.declared("rate_limit")

    def _whose(self, given: Whose, *, must_exist: bool) -> Whose:
        """Those whom a setting is for, once it is known which limits the workers have."""
        kinds = [
            Whose({}, tuple(each["per"])) if each["per"] else Whose(each["only"], ())
            for each in self._declared()
        ]
        if not any(given):
            if len({*map(_scope, kinds)}) == 1:
                return kinds[0]
            given = given if given in kinds else Whose({}, ("model",))
        each = Whose({}, tuple(sorted(given.labels))) if given.labels else given
        if must_exist and kinds and given not in kinds and each not in kinds:
            known = "; ".join(sorted({*map(str, kinds)}))
            raise ValueError(
                "A limit set by hand replaces one in the code, and no worker declares a rate "
                f"limit for {given}. They declare one for: {known}."
            )
        return given

    def _set_by_hand(self, scope: str) -> dict[str, Any]:
        source = "return call('HGET', prefix .. 'limits', ARGV[2])"
        stored = self._store.execute(source, f"rate:{scope}") or ""
        return dict(pair.split("=") for pair in stored.split())

    def _write(self, scope: str, limits: Mapping[str, Any]) -> None:
        self._store.namespace.set_by_hand("limits", f"rate:{scope}", _text(limits) or None)

    def _read(self, declared: Declaration, counters: Sequence[Sequence[str]]) -> list[LimitStatus]:
        hand_set = "rate:" if declared["per"] else f"rate:{scope_text(declared['only'])}"
        found = []
        for start in range(0, len(counters), _PAGE):
            page = counters[start : start + _PAGE]
            rows = self._store.execute(
                _LUA, "read", *(" ".join((*each, hand_set)) for each in page)
            )
            for (family, scope), row in zip(page, rows, strict=True):
                endpoint = unescape(family.rpartition(":")[2]) or None
                found += _entries(declared, declared["only"] | parse_scope(scope), endpoint, row)
        return found


def _entries(
    declared: Declaration, scope: dict[str, str], endpoint: str | None, row: str
) -> list[LimitStatus]:
    limits = dict(declared["limits"])
    for label, table in declared.get("overrides", {}).items():
        limits |= table.get(scope.get(label), {})
    entries = []
    for name, figures in zip(RateLimit.LIMITS, row.split(), strict=True):
        used, by_hand = figures.split("/")
        limit = int(by_hand) if by_hand else limits.get(name)
        if limit is not None or (declared["varies"] and not limits and name in ("rpm", "tpm")):
            varies = declared["varies"] and not by_hand
            entries.append(
                LimitStatus(name, scope, endpoint, limit, int(used), bool(by_hand), varies)
            )
    return entries


def _scope(whose: Whose) -> str:
    """As the script looks it up."""
    return ",".join(f"{name}=*" for name in whose.per) or scope_text(whose.labels)


def _text(limits: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={limit}" for name, limit in limits.items())
