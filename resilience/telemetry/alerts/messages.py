"""The words of each alert."""

import os
import shlex
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from math import ceil
from typing import Any, NamedTuple

from budgets.declared import Declared
from budgets.labels import parse_scope, show_scope
from budgets.ledger import show_amount
from budgets.money import show
from budgets.setting import Whose
from resilience.core.events import Notice
from resilience.core.records import CallRecord, new_id
from resilience.store.notices import parse_notice
from resilience.telemetry.alerts.alert import Alert
from resilience.telemetry.alerts.destination import Destination, fingerprint

DIGEST_LINES = 10

_BREAKER_CAUSES = {
    "errors": "after failures in a row",
    "failure_rate": "because too many of its calls failed",
    "probe": "again, because its probe failed",
}
_PROVIDER_CAUSES = {
    "billing": "the account has a billing problem",
    "auth": "the key is not accepted",
    "daily_quota": "the day's quota is used up",
}


class _Words(NamedTuple):
    summary: str
    advice: str
    command: Sequence[str]


def of_entry(entry: str, namespace: str, budgets: Sequence[Declared] = ()) -> Alert:
    """The alert for an entry of the store's log."""
    notice = parse_notice(entry, namespace)
    details, more = notice.details, dict[str, Any]()
    if "period" in details:
        # A notice's scope has the `only` labels too, but a limit is set by the `per` labels alone.
        own = parse_scope(entry.split()[2])
        whose, kind = Whose(own or dict(notice.scope), ()), (details["unit"], details["period"])
        more["per"] = tuple(own)
        if details["enforcement"] == "soft" and any(
            each.hard and each.ledger[:2] == kind and whose.replaces(each) for each in budgets
        ):
            more["under_hard_limit"] = True
    return _of_notice(notice, fingerprint(namespace, entry), more)


def of_own(notice: Notice) -> Alert:
    """The alert for a notice that only this worker has."""
    return _of_notice(notice, new_id(), {"worker": f"{socket.gethostname()}:{os.getpid()}"})


def _of_notice(notice: Notice, id: str, more: Mapping[str, Any]) -> Alert:
    details = {**notice.details, **more}
    words = _WORDING[notice.kind.partition("_")[0]](notice.kind, notice.scope, details)
    time = datetime.fromtimestamp(notice.time, UTC)
    return _alert(
        notice.kind, notice.namespace, words, id=id, time=time, scope=notice.scope, details=details
    )


def of_call(record: CallRecord, destination: Destination, namespace: str) -> Alert | None:
    """One alert, if the call is above either of the destination's thresholds."""
    dear, slow = destination.cost_above, destination.duration_above
    cost, seconds = record.total_cost, record.duration_ms / 1000
    threshold: Decimal | float
    if dear is not None and cost is not None and cost > dear:
        kind, threshold, excess = "expensive_call", dear, f"cost {show(cost)}, above {show(dear)}"
    elif slow is not None and seconds > slow:
        kind, threshold, excess = "slow_call", slow, f"took {seconds:,.2f} s, above {slow:g} s"
    else:
        return None
    model, attempts = record.chosen_model or record.model, len(record.attempts)
    price = "an unknown cost" if cost is None else show(cost)
    words = _Words(
        f"A call to {model!r}{_whose(record.labels)} {excess}.",
        f"It ended in {record.status} after {seconds:,.2f} s and {attempts} "
        f"attempt{'s' * (attempts != 1)}, with {record.input_tokens:,} tokens in and "
        f"{record.output_tokens:,} out, for {price}. To see it:",
        ("calls", "show", record.id),
    )
    details = {
        "call_id": record.id,
        "model": model,
        "status": record.status,
        "cost": cost,
        "duration_ms": record.duration_ms,
        "threshold": threshold,
    }
    scope = dict(record.labels)
    return _alert(
        kind, namespace, words, id=record.id, time=record.ended_at, scope=scope, details=details
    )


def digest(alerts: Sequence[Alert]) -> Alert:
    counts = Counter(each.kind for each in alerts)
    # Each kind gets a line before any gets a second, so that a flood hides nothing else.
    seen: Counter[str] = Counter()
    turns = []
    for index, each in enumerate(alerts):
        seen[each.kind] += 1
        turns.append((seen[each.kind], index))
    shown = sorted(index for _, index in sorted(turns)[:DIGEST_LINES])
    lines = [f"- {alerts[index].summary[:300]}" for index in shown]
    if len(alerts) > len(shown):
        lines.append(f"- and {len(alerts) - len(shown):,} more.")
    tally = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    words = _Words(
        f"{len(alerts):,} alerts: {tally}.",
        "\n".join([*lines, "To see where things stand:"]),
        ["status"],
    )
    id, last = fingerprint(*(each.id for each in alerts)), alerts[-1]
    fields = {"id": id, "time": last.time, "details": dict(counts), "alerts": tuple(alerts)}
    return _alert("digest", last.namespace, words, **fields)


def trial(namespace: str) -> Alert:
    words = _Words("This is a test of llm-resilience's alerts.", "Nothing needs doing.", ())
    return _alert("test", namespace, words)


def _alert(kind: str, namespace: str, words: _Words, **fields: Any) -> Alert:
    summary, advice, command = words
    if namespace != "default":
        summary = f"[{repr(namespace)[1:-1]}] {summary}"
        command = command and ("--namespace", namespace, *command)
    line = " ".join(map(_quoted, ("resilience", *command))) if command else ""
    return Alert(
        kind=kind, namespace=namespace, summary=summary, advice=advice, command=line, **fields
    )


def _budget(kind: str, scope: Mapping[str, str], details: Mapping[str, Any]) -> _Words:
    unit, period, spent, limit = (details[name] for name in ("unit", "period", "spent", "limit"))
    figures = f"{show_amount(unit, spent)} of {show_amount(unit, limit)} spent"
    if details["unconfirmed"]:
        figures += f", and {show_amount(unit, details['unconfirmed'])} unconfirmed"
    hard = details["enforcement"] == "hard"
    if kind == "budget_warning":
        state = f"has passed {details['level'] * 100:g}%"
        effect = "At the limit, calls will be refused." if hard else "The limit is soft."
    else:
        state = f"has reached its {details['enforcement']} limit"
        effect = "Calls that do not fit are refused." if hard else "Calls go on."
    resets = f"It resets at {_at(end)}." if (end := details["resets_at"]) else "It never resets."
    summary = f"The {period} budget{_whose(scope)} {state}: {figures}."
    labels = [f"{name}={scope[name]}" for name in details["per"] or scope]
    if details.get("under_hard_limit"):  # `set` would replace that one, and so might lower it.
        advice = f"{effect} {resets} To see it beside the hard limit:"
        return _Words(summary, advice, ("budgets", "status", period, *labels))
    raised = 2 * (limit if spent < 2 * limit else Decimal(ceil(spent))) or Decimal(1)
    in_unit = () if unit == "usd" else ("--unit", unit)
    return _Words(
        summary,
        f"{effect} {resets} To raise the limit to {show_amount(unit, raised)}:",
        ("budgets", "set", period, f"{raised.normalize():f}", *labels, *in_unit),
    )


def _breaker(kind: str, scope: Mapping[str, str], details: Mapping[str, Any]) -> _Words:
    subject, model = f"The breaker of {_model(scope, details)}", _model_argument(scope)
    by_hand = details["reason"] == "manual"
    if kind == "breaker_closed":
        cause = "was closed by hand" if by_hand else "has closed"
        return _Words(
            f"{subject} {cause}.", "Calls reach it again. To check:", ("breakers", "status", *model)
        )
    cause = "was opened by hand" if by_hand else "opened"
    if reason := _BREAKER_CAUSES.get(details["reason"]):
        cause += f" {reason}"
    until = _at(details["until"]) if details["until"] else "it is closed"
    then = "" if by_hand else ", when one call will probe it"
    return _Words(
        f"{subject} {cause}.",
        f"Calls fall back or are refused until {until}{then}. To close it now:",
        ("breakers", "close", *model) if model else ("breakers", "reset"),
    )


def _provider(kind: str, scope: Mapping[str, str], details: Mapping[str, Any]) -> _Words:
    cause = _PROVIDER_CAUSES.get(details["reason"], details["reason"])
    return _Words(
        f"The provider refuses {_model(scope, details)}: {cause}.",
        f"Calls with that key fall back or are refused until {_at(details['until'])}, and are "
        "then tried again. Once the account is put right, to resume at once:",
        ("breakers", "close", *_model_argument(scope)),
    )


def _store(kind: str, scope: Mapping[str, str], details: Mapping[str, Any]) -> _Words:
    store, worker = f"The store at {details['store']}", f"worker {details['worker']}"
    if kind == "store_lost":
        summary = f"{store} has stopped answering {worker}."
        advice = (
            "Until it is back, hard budgets refuse calls unless they have on_store_error='allow'. "
            "Breakers and rate limits run on local state, and spend is kept. To find the cause:"
        )
    elif kind == "store_back":
        summary = f"{store} is answering {worker} again."
        advice = "The spend that was waiting is being booked. To check the budgets:"
        return _Words(summary, advice, ("budgets", "status"))
    else:
        summary = f"{store} came back empty or stale."
        advice = (
            f"The {worker} raised the budgets that it knows to the totals that it last saw. "
            "Other spend may be missing. To check the store's persistence:"
        )
    return _Words(summary, advice, ("doctor",))


_WORDING: dict[str, Callable[[str, Mapping[str, str], Mapping[str, Any]], _Words]] = {
    "budget": _budget,
    "breaker": _breaker,
    "provider": _provider,
    "store": _store,
}


def _whose(labels: Mapping[str, str]) -> str:
    return f" for {show_scope(labels)}" if labels else ""


def _model(scope: Mapping[str, str], details: Mapping[str, Any]) -> str:
    model = repr(scope["model"]) if "model" in scope else "all models"
    endpoint = details.get("endpoint", "")
    others = {name: value for name, value in scope.items() if name != "model"}
    return model + ("" if endpoint in ("", "-", "*") else f" at {endpoint}") + _whose(others)


def _model_argument(scope: Mapping[str, str]) -> tuple[str, ...]:
    if "model" not in scope:
        return ()
    return ("--", scope["model"]) if scope["model"].startswith("-") else (scope["model"],)


def _at(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _quoted(word: str) -> str:
    """One shell word, on one line, with nothing invisible in it."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogatepass")
    spelt = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in data
    )
    return f"$'{''.join(spelt)}'"
