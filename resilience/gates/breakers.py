"""`stack.breakers`: sees and steers the fleet's breakers."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from budgets.labels import label_value, parse_scope, scope_text, unescape
from budgets.options import Duration, seconds
from budgets.threads import in_thread
from resilience.core.events import Notice
from resilience.gates.plan import BREAKER_LUA
from resilience.gates.refusals import show_duration
from resilience.store.base import lua
from resilience.store.notices import parse_notice
from resilience.store.steering import Steering

_LUA = BREAKER_LUA + lua("resilience.gates", "breakers")
_PAGE = 200


@dataclass(frozen=True)
class BreakerStatus:
    model: str
    endpoint: str | None
    """None for a model opened by hand, which covers every endpoint."""
    state: Literal["closed", "open", "half-open"]
    cause: str | None = None
    """"failures", "manual", or why one credential is paused: "retry_after", "billing", ..."""
    until: datetime | None = None
    """When it lets a probe through, or when the pause ends."""
    calls: int = 0
    failures: int = 0
    reason: str | None = None
    """What the operator gave."""
    scope: dict[str, str] = field(default_factory=dict)
    """Its other labels, when the breaker has `per`."""


class Breakers:
    def __init__(self, store: Steering) -> None:
        self._store = store

    def status(self, model: str | None = None) -> list[BreakerStatus]:
        """Breakers that have seen traffic, models opened by hand, and paused credentials."""
        self._store.sync()
        now, found = self._visit("read", model)
        for name, value in self._store.namespace.hand_set("opened").items():
            ends, _, reason = value.partition(" ")
            opened = parse_scope(name)["model"]
            if _wanted(opened, model) and not 0 < int(ends) <= now * 1000:
                manual = {"until": _moment(int(ends)), "reason": json.loads(reason)}
                covered = [each for each in found if each.model == opened]
                found = [each for each in found if each.model != opened] + [
                    BreakerStatus(opened, endpoint, "open", "manual", **manual)
                    for endpoint in {each.endpoint for each in covered} or {None}
                ]
        return sorted(
            found, key=lambda each: (each.model, each.endpoint or "", each.state != "open")
        )

    def open(
        self,
        model: str,
        duration: Duration | None = None,
        *,
        reason: str | None = None,
        by: str | None = None,
    ) -> None:
        """Refuse calls to a model on every endpoint, until closed or for the time given."""
        namespace, scope = self._store.namespace, _scope(model)
        length = 0 if duration is None else seconds(duration, "duration")
        ends = round((namespace.now() + length) * 1000) if length else 0
        namespace.set_by_hand("opened", scope_text(scope), f"{ends} {json.dumps(reason)}")
        target = f"{model} for {show_duration(length)}" if length else model
        namespace.log_change("breakers open", target, reason, by)
        self._announce("breaker_opened", scope, "closed", ends)

    def close(self, model: str, *, reason: str | None = None, by: str | None = None) -> None:
        """Let calls to a model through again, whatever opened or paused it."""
        self._close(_scope(model)["model"])
        self._store.namespace.log_change("breakers close", model, reason, by)

    def reset_all(self, *, reason: str | None = None, by: str | None = None) -> None:
        self._close(None)
        self._store.namespace.log_change("breakers reset", "all", reason, by)

    astatus = in_thread(status)
    aopen = in_thread(open)
    aclose = in_thread(close)
    areset_all = in_thread(reset_all)

    def _close(self, model: str | None) -> None:
        self._store.sync()
        self._visit("close", model)
        namespace = self._store.namespace
        for name in namespace.hand_set("opened"):
            scope = parse_scope(name)
            if _wanted(scope["model"], model) and namespace.set_by_hand("opened", name, None):
                self._announce("breaker_closed", scope, "open", 0)

    def _announce(self, kind: str, scope: dict[str, str], before: str, ends: int) -> None:
        details = f"endpoint= from={before} reason=manual until={ends // 1000}"
        source = "announce(ARGV[2], ARGV[3], ARGV[4]) return notices"
        self._tell(self._store.execute(source, kind, scope_text(scope), details))

    def _tell(self, entries: list[str]) -> None:
        for entry in entries:
            notice: Notice = parse_notice(entry, self._store.namespace.name)
            self._store.namespace.notify(notice)

    def _visit(self, action: str, model: str | None) -> tuple[float, list[BreakerStatus]]:
        listed = self._store.namespace.scan(_LUA, "list")
        names = [name for name in listed if _wanted(_model_of(name), model)]
        found = []
        for start in range(0, len(names) or 1, _PAGE):
            page = names[start : start + _PAGE]
            now, notices, *rows = self._store.execute(_LUA, action, *page)
            self._tell(notices)
            pairs = zip(page, rows, strict=True)
            found += [status for name, row in pairs if (status := _status(name, row, int(now)))]
        return int(now) / 1000, found


def _scope(model: str) -> dict[str, str]:
    if not isinstance(model, str) or not model.strip():
        raise ValueError(f"Name a model, not {model!r}.")
    return {"model": label_value("model", model.strip())}


def _model_of(name: str) -> str:
    scope = parse_scope(name.split()[1])
    return scope.get("model") or scope["provider"]


def _wanted(name: str, model: str | None) -> bool:
    return model is None or name in (model, label_value("model", model))


def _moment(milliseconds: int) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, UTC) if milliseconds > 1 else None


def _status(name: str, row: str, now: int) -> BreakerStatus | None:
    if not row:
        return None
    family, scope_part = name.split()
    kind, endpoint, only = family.split(":")
    state, ends, calls, failures = row.split()
    model, endpoint, until = _model_of(name), unescape(endpoint), _moment(int(ends))
    if kind == "p":
        return BreakerStatus(model, endpoint, "open", state, until) if int(ends) > now else None
    scope = {label: value for label, value in parse_scope(scope_part).items() if label != "model"}
    scope |= parse_scope(only)
    if state == "closed":
        return BreakerStatus(
            model, endpoint, "closed", calls=int(calls), failures=int(failures), scope=scope
        )
    waiting = state == "open" and int(ends) > now
    return BreakerStatus(
        model, endpoint, "open" if waiting else "half-open", "failures", until, scope=scope
    )
