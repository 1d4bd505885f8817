"""Which namespaces there are: each has a row in the partition of every shorter prefix.

A row is written before the namespace's first item and deleted after its last, so the directory
may name a namespace that is empty, but does not miss one.
"""

from __future__ import annotations

from collections.abc import Callable

from langgraph_nappai.backends.cassandra.connection.database import Call, Database
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.store.records import BELOW, Namespace, partition_of
from langgraph_nappai.store.table import Partition


def below(database: Database, prefix: Namespace) -> Steps[list[Namespace]]:
    """The namespaces that begin with `prefix` and are longer, sorted."""
    found: list[Namespace] = []
    yield from Partition(database, prefix).scan(
        BELOW, lambda rows: found.extend(tuple(body.decode().split(".")) for _, body in rows)
    )
    return sorted(found)


def add(partition: Partition, stamp: int) -> Steps[None]:
    name = ".".join(partition.namespace).encode()
    return _in_prefixes(partition, lambda prefix, slot: prefix.insert(BELOW, slot, name, stamp))


def remove(partition: Partition, stamp: int) -> Steps[None]:
    return _in_prefixes(partition, lambda prefix, slot: prefix.delete(BELOW, slot, stamp))


def _in_prefixes(partition: Partition, call: Callable[[Partition, bytes], Call]) -> Steps[None]:
    database, namespace = partition.database, partition.namespace
    yield from together(
        database.write([call(Partition(database, namespace[:length]), partition_of(namespace))])
        for length in range(len(namespace))
    )
