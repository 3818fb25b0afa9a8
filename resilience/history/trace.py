"""The tree of a run: nested runs, calls, attempts and tools, with their costs rolled up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from sqlalchemy import Connection

from budgets.money import from_attos
from resilience.core.records import AttemptRecord, _plain
from resilience.history.errors import NotInHistoryError
from resilience.history.plain import column_text
from resilience.history.reader import Reader, calls, events, filled
from resilience.history.stored import LOST, Details, StoredCall, StoredEvent

MAX_SPANS = 50_000
"""The most calls in a trace, and the most events."""
MAX_WORKERS = 1000

Certainty = Literal["exact", "estimated", "incomplete"]
_CERTAINTIES: tuple[Certainty, ...] = ("exact", "estimated", "incomplete")


@dataclass(eq=False)
class Node:
    kind: str
    """"run", "call", "attempt", an event's kind, or "missing" for a part that is not stored."""
    name: str
    id: str | None
    started: float
    duration_ms: float
    status: str
    record: StoredCall | StoredEvent | AttemptRecord | None = field(default=None, repr=False)
    error: str | None = None
    details: Details | None = None
    children: list["Node"] = field(default_factory=list, repr=False)
    # These count the node and all that is under it.
    calls: int = 0
    tokens: int = 0
    attos: int = field(default=0, repr=False)
    certainty: Certainty = "exact"
    """Of the cost. "incomplete": a model has no price, or a part is running, lost or missing."""

    @property
    def cost(self) -> Decimal:
        return from_attos(self.attos)

    def walk(self) -> Iterator[tuple[int, "Node"]]:
        """This node and all under it, in order, each with its depth."""
        left = [(0, self)]
        while left:
            depth, node = left.pop()
            yield depth, node
            left += ((depth + 1, child) for child in reversed(node.children))

    def to_dict(self) -> dict[str, Any]:
        names = (
            *("kind", "name", "id", "started", "duration_ms", "status", "error", "details"),
            *("calls", "tokens", "cost", "certainty", "children"),
        )
        return {name: _plain(getattr(self, name)) for name in names}


def trace(reader: Reader, id: str) -> Node:
    with reader.snapshot() as connection:
        roots = _roots(reader, connection, column_text(id))
        if not roots:
            raise NotInHistoryError(
                f"Namespace {reader.namespace!r} has no call or run {id!r:.80}."
            )
        spans, is_cut = [], False
        for table in (calls, events):
            inside = table.c.root_id.in_(roots) & filled(table.c.root_id)
            for condition in (table.c.id.in_(roots), inside):
                found = reader.find(connection, table, condition, MAX_SPANS + 1, with_details=False)
                spans += found[:MAX_SPANS]
                is_cut |= len(found) > MAX_SPANS
    top = _joined(spans, roots)
    if is_cut:
        top.children.append(_missing(f"all after the first {MAX_SPANS:,}", None, top.children[-1]))
    for _, node in reversed(list(top.walk())):
        _roll_up(node)
    return top


def _roots(reader: Reader, connection: Connection, id: str) -> list[str]:
    """The id's root and, if workers share that run, theirs too."""
    found = reader.find(connection, calls, calls.c.id == id, with_details=False)
    found = found or reader.find(connection, events, events.c.id == id)
    roots = [each.root_id for each in found]
    top = reader.find(connection, events, events.c.id.in_(roots))
    if shared := (top and top[0].run_id) if found else id:
        sharing = (events.c.run_id == shared) & filled(events.c.run_id)
        roots += (each.root_id for each in reader.find(connection, events, sharing, MAX_WORKERS))
    return list(dict.fromkeys(roots))


def _joined(spans: list[Any], roots: list[str]) -> Node:
    spans.sort(key=lambda span: (span.started, span.id))
    nodes = {span.id: _node(span) for span in spans}
    for span in spans:
        child, above = nodes[span.id], [span.parent_id, span.root_id]
        for parent in dict.fromkeys(above if span.parent_id else ()):
            is_known = parent in nodes
            nodes.setdefault(parent, _missing("purged, or not stored yet", parent, child))
            nodes[parent].children.append(child)
            if is_known:
                break
            child = nodes[parent]
    tops = [nodes[root] for root in roots if root in nodes]
    if len(tops) == 1:
        return tops[0]
    status = next((each.status for each in tops if each.status != "success"), "success")
    name = f"{tops[0].name}, by {len(tops)} workers"
    return Node("run", name, None, tops[0].started, 0, status, children=tops)


def _node(span: StoredCall | StoredEvent) -> Node:
    facts = span.id, span.started, span.duration_ms, span.status, span, span.error, span.details
    if isinstance(span, StoredEvent):
        node = Node(span.kind, span.name, *facts)
    else:
        name = f"{span.model} (from the cache)" if span.cache_hit else span.model
        node = Node("call", name, *facts, children=[*map(_attempt, span.attempts)], calls=1)
    if span.status == "running" or span.error_kind == LOST:
        node.certainty = "incomplete"
    return node


def _attempt(attempt: AttemptRecord) -> Node:
    status = "refused" if attempt.short_circuited else "success" if attempt.succeeded else "error"
    if attempt.succeeded and attempt.usage is None and not attempt.duration_ms:
        status = "running"
    node = Node("attempt", attempt.model, None, attempt.started, attempt.duration_ms, status)
    node.record, node.error, node.attos = attempt, attempt.error, sum(attempt.cost_attos or ())
    node.tokens = attempt.usage.total_tokens if attempt.usage else 0
    if attempt.cost_attos is None:
        node.certainty = "incomplete"
    elif attempt.cost_estimated:
        node.certainty = "estimated"
    return node


def _missing(why: str, id: str | None, child: Node) -> Node:
    return Node("missing", why, id, child.started, 0, "unknown", certainty="incomplete")


def _roll_up(node: Node) -> None:
    node.children.sort(key=lambda child: child.started)
    for child in node.children:
        node.calls += child.calls
        node.tokens += child.tokens
        node.attos += child.attos
        node.certainty = max(node.certainty, child.certainty, key=_CERTAINTIES.index)
    if node.children and (node.record is None or node.status == "running"):
        node.started = min(node.started, node.children[0].started)
        end = max(each.started * 1000 + each.duration_ms for each in node.children)
        node.duration_ms = end - node.started * 1000
