"""What each page shows. These block, and run in a thread."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from starlette.responses import Response

from budgets.status import forecast
from resilience.config.durations import parse_duration
from resilience.history.stored import StoredCall
from resilience.ops.dashboard.charts import Chart, charts
from resilience.ops.dashboard.rendering import Visit
from resilience.ops.history_commands.query import FILTERS, narrowed

if TYPE_CHECKING:
    from resilience.history.calls import Calls
    from resilience.history.figures import Summary

PAGE = 50
MAX_STEPS = 500
"""Rows of a waterfall on one page."""
MAX_BREAKERS = 200
_PERIOD = ("period", "since", "until")


def summary(visit: Visit) -> Response:
    period, chosen = _period(visit)
    report = chosen.summary()
    groups = {name: chosen.cost_by(name, 6) for name in ("model", "agent", "tenant")}
    drawn = _charts(chosen, report)
    return visit.page("summary", period=period, summary=report, groups=groups, charts=drawn)


def calls(visit: Visit) -> Response:
    filters = {name: text for name, text in visit.query.items() if name in FILTERS}
    try:
        chosen = narrowed(visit.stack.history, filters)
    except ValueError as error:
        return visit.page("calls", 400, filters=filters, message=str(error))
    found = chosen.latest(PAGE + 1, before=visit.query.get("before"))
    older = found[PAGE - 1].id if len(found) > PAGE else None
    values = {"calls": found[:PAGE], "older": older, "count": chosen.count()}
    return visit.page("calls", filters=filters, **values)


def runs(visit: Visit) -> Response:
    query = {name: text for name, text in visit.query.items() if name == "until"}
    found = narrowed(visit.stack.history, query).events("run", PAGE + 1)
    older = found[PAGE - 1].started_at.isoformat() if len(found) > PAGE else None
    return visit.page("runs", runs=found[:PAGE], older=older)


def find(visit: Visit) -> Response:
    wanted = visit.query.get("id", "").strip()
    return visit.redirect(f"/trace/{quote(wanted, safe='')}" if wanted else "/calls")


def trace(visit: Visit) -> Response:
    history, wanted = visit.stack.history, visit.request.path_params["id"]
    top = history.trace(wanted)
    steps = list(top.walk())
    at = next((at for at, (_, node) in enumerate(steps) if node.id == wanted), 0)
    chosen = steps[at][1]
    first = visit.query.get("from", "")
    start = int(first) if first.isdecimal() else at // MAX_STEPS * MAX_STEPS
    end = max(node.started * 1000 + node.duration_ms for _, node in steps)
    is_call = isinstance(chosen.record, StoredCall)
    return visit.page(
        "trace",
        top=top,
        chosen=chosen,
        steps=steps[start : start + MAX_STEPS],
        paging=(start, MAX_STEPS, len(steps)),
        length_ms=max(end - top.started * 1000, 0.001),
        call=history.get(wanted) if is_call else None,
        event=None if is_call or chosen.record is None else history.event(chosen.id or ""),
        replays=history.replays(wanted) if is_call else [],
    )


def agents(visit: Visit) -> Response:
    period, chosen = _period(visit)
    return visit.page("agents", period=period, agents=chosen.cost_by("agent", 200))


def agent(visit: Visit) -> Response:
    period, chosen = _period(visit)
    name = visit.query.get("name", "")
    report, own = chosen.agent_report(name), chosen.agent(name)
    versions = sorted(filter(None, report.versions), key=lambda text: (len(text), text))
    before, after = ["", "", *versions][-2:]
    pair = visit.query.get("before", before), visit.query.get("after", after)
    summary = own.summary()
    return visit.page(
        "agent",
        period=period,
        report=report,
        summary=summary,
        versions=versions,
        pair=pair,
        comparison=chosen.compare(name, *pair) if len(versions) > 1 else None,
        charts=_charts(own, summary),
    )


def budgets(visit: Visit) -> Response:
    entries = visit.stack.budgets.overview(20)
    now = datetime.fromtimestamp(visit.stack._setup.namespace.now(), UTC)
    return visit.page("budgets", budgets=[(each, forecast(each, now)) for each in entries])


def breakers(visit: Visit) -> Response:
    found = sorted(visit.stack.breakers.status(), key=lambda each: each.state == "closed")
    shown = {"breakers": found[:MAX_BREAKERS], "hidden": max(len(found) - MAX_BREAKERS, 0)}
    return visit.page("breakers", changes=visit.stack.audit(20), **shown)


def open_breaker(visit: Visit) -> Response:
    form = visit.form
    duration = parse_duration(form["duration"]) if "duration" in form else None
    model, reason = form.get("model", ""), form.get("reason")
    visit.stack.breakers.open(model, duration, reason=reason, by=visit.user)
    return visit.redirect("/breakers")


def close_breaker(visit: Visit) -> Response:
    form = visit.form
    visit.stack.breakers.close(form.get("model", ""), reason=form.get("reason"), by=visit.user)
    return visit.redirect("/breakers")


def _period(visit: Visit) -> "tuple[dict[str, str], Calls]":
    given = {name: text for name, text in visit.query.items() if name in _PERIOD}
    if given.keys() == {"until"}:
        given["since"] = given["until"]
    given = given or {"period": "7d"}
    return given, narrowed(visit.stack.history, given)


def _charts(chosen: "Calls", period: "Summary") -> list[Chart]:
    every: Any = "hour" if period.end - period.start <= timedelta(days=1) else "day"
    return charts(chosen.trend(every), every)
