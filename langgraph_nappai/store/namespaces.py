"""`list_namespaces`: the directory's names that match and still have items."""

from __future__ import annotations

from itertools import groupby, islice, takewhile

from langgraph.store.base import ListNamespacesOp, MatchCondition

from langgraph_nappai.backends.cassandra.connection.database import Database
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.store import directory
from langgraph_nappai.store.listing import Listings
from langgraph_nappai.store.records import Namespace


def list_namespaces(
    database: Database, listings: Listings, op: ListNamespacesOp
) -> Steps[list[Namespace]]:
    conditions = op.match_conditions or ()
    prefixes = [one.path for one in conditions if one.match_type == "prefix"]
    literal = (tuple(takewhile(lambda label: label != "*", path)) for path in prefixes)
    start = max(literal, key=len, default=())
    names = ([start] if start else []) + (yield from directory.below(database, start))
    matching = (name for name in names if all(_matches(name, one) for one in conditions))
    groups = (list(group) for _, group in groupby(matching, lambda name: name[: op.max_depth]))

    def has_items(group: list[Namespace]) -> Steps[bool]:
        for name in group:
            if (yield from listings.has_items(name, in_directory=name != start)):
                return True
        return False

    found: list[Namespace] = []
    while some := list(islice(groups, min(op.offset + op.limit - len(found), len(names)))):
        kept = yield from together(map(has_items, some), width=32)
        found += [group[0][: op.max_depth] for group, has in zip(some, kept, strict=True) if has]
    return found[op.offset :]


def _matches(name: Namespace, condition: MatchCondition) -> bool:
    path = condition.path
    if len(name) < len(path):
        return False
    labels = name if condition.match_type == "prefix" else name[len(name) - len(path) :]
    return all(wanted in ("*", label) for wanted, label in zip(path, labels, strict=False))
