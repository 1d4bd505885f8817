"""Names, table shapes, and making sure that the tables are there."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cassandra import Unauthorized

from langgraph_nappai.core.errors import StorageError

LONGEST_NAME = 48
_COLUMNS = (
    "SELECT column_name, type, kind, position, clustering_order FROM system_schema.columns "
    "WHERE keyspace_name = %s AND table_name = %s"
)


def clean_name(given: object, what: str, longest: int = LONGEST_NAME) -> str:
    """As CQL reads it: folded to lower case unless it is in double quotes."""
    text = given.strip() if isinstance(given, str) else ""
    if not re.fullmatch(rf'[A-Za-z]\w{{0,{longest - 1}}}|"\w{{1,{longest}}}"', text, re.ASCII):
        raise ValueError(
            f"{what} must be a letter followed by letters, digits or underscores, "
            f"{longest} at most, not {given!r}"
        )
    return text.strip('"') if text.startswith('"') else text.lower()


def clean_prefix(given: object) -> str:
    """A `table_prefix`, with room for the longest ending of a table's name."""
    return clean_name(given, "table_prefix", LONGEST_NAME - len("_threads"))


class Table(NamedTuple):
    name: str
    columns: Mapping[str, str]  # the partition key, then the clustering columns, then the rest
    clustering: tuple[str, ...] = ()  # the order of each clustering column

    def qualified(self, keyspace: str | None) -> str:
        return f'"{keyspace}"."{self.name}"' if keyspace else f'"{self.name}"'

    def cql(self, keyspace: str | None) -> str:
        key = list(self.columns)[: 1 + len(self.clustering)]
        columns = "".join(f"    {name} {type_},\n" for name, type_ in self.columns.items())
        order = ", ".join(map(" ".join, zip(key[1:], self.clustering, strict=True)))
        return (
            f"CREATE TABLE IF NOT EXISTS {self.qualified(keyspace)} (\n"
            f"{columns}    PRIMARY KEY ({', '.join(key)})\n)"
            f"{f' WITH CLUSTERING ORDER BY ({order})' if order else ''};"
        )

    def fits(self, found: list[tuple[Any, ...]]) -> bool:
        """Whether a table has these columns and this key. It may have more columns."""
        places = [
            ("partition_key", 0, "none"),
            *(("clustering", index, order.lower()) for index, order in enumerate(self.clustering)),
            *[("regular", -1, "none")] * len(self.columns),
        ]
        wanted = {(*one, *place) for one, place in zip(self.columns.items(), places, strict=False)}
        return wanted <= set(found) and all(row in wanted or row[3] < 0 for row in found)


def ensure(
    keyspace: str,
    tables: list[Table],
    query: Callable[..., list[tuple[Any, ...]]],
    create: Callable[[str], None] | None,
) -> list[Table]:
    """Create only what is missing, so that a role with SELECT and MODIFY alone gets through.

    Without `create`, the missing tables are returned instead.
    """
    missing = []
    for table in tables:
        found = query(_COLUMNS, keyspace, table.name)
        if found and not table.fits(found):
            raise StorageError(
                f"table {keyspace}.{table.name} has another shape than this one, "
                f"so choose another name:\n{table.cql(keyspace)}"
            )
        if found:
            continue
        keyspaces = [name for (name,) in query("SELECT keyspace_name FROM system_schema.keyspaces")]
        if keyspace not in keyspaces:
            alike = [f"; for {n} write '\"{n}\"'" for n in keyspaces if n.lower() == keyspace]
            raise StorageError(
                f"keyspace {keyspace} does not exist: create it first{''.join(alike)}. "
                f'On one node: CREATE KEYSPACE "{keyspace}" WITH replication = '
                "{'class': 'NetworkTopologyStrategy', 'replication_factor': 1}"
            )
        if create is None:
            missing.append(table)
            continue
        try:
            create(table.cql(keyspace))
        except Unauthorized:
            raise StorageError(
                f"table {keyspace}.{table.name} is missing and this role may not create it. "
                f"Have it created:\n{table.cql(keyspace)}"
            ) from None
    return missing
