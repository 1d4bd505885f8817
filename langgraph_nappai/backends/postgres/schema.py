"""Names and tables on PostgreSQL."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

NOW = "date_part('epoch', now())"
_KEY = 'text COLLATE "C" NOT NULL'  # sorts by bytes, as the other backends do
_LONGEST_NAME = 63
_LONGEST_ENDING = len("_listing_expires")


class Table(NamedTuple):
    name: str
    columns: Mapping[str, str]  # apart from `expires`
    key: str
    indexes: Mapping[str, str] = {}


class Names(NamedTuple):
    schema: str | None

    def of(self, table: str) -> str:
        return f'"{self.schema}"."{table}"' if self.schema else f'"{table}"'

    def create_schema(self) -> list[str]:
        return [f'CREATE SCHEMA IF NOT EXISTS "{self.schema}"'] if self.schema else []

    def create(self, table: Table) -> list[str]:
        name, key = self.of(table.name), f'"{table.name}_key"'
        columns = "".join(f'    "{column}" {kind},\n' for column, kind in table.columns.items())
        indexes = {"expires": "(expires) WHERE expires IS NOT NULL", **table.indexes}
        return [
            f"CREATE TABLE IF NOT EXISTS {name} (\n{columns}    expires float8\n)",
            f"CREATE UNIQUE INDEX IF NOT EXISTS {key} ON {name} ({table.key})",
            # A primary key cannot descend, and logical replication needs one or this.
            f"ALTER TABLE {name} REPLICA IDENTITY USING INDEX {key}",
            *(
                f'CREATE INDEX IF NOT EXISTS "{table.name}_{ending}" ON {name} {on}'
                for ending, on in indexes.items()
            ),
        ]


def clean_name(given: object, what: str, longest: int = _LONGEST_NAME - _LONGEST_ENDING) -> str:
    """As SQL reads it: folded to lower case unless it is in double quotes."""
    text = given.strip() if isinstance(given, str) else ""
    found = re.fullmatch(rf'([\w-]{{1,{longest}}})|"([\w -]{{1,{longest}}})"', text, re.ASCII)
    if found is None:
        raise ValueError(
            f"{what} must be letters, digits, hyphens or underscores, {longest} at most, "
            f"not {given!r}"
        )
    return found[2] or found[1].lower()


def names_in(schema: str | None) -> Names:
    is_blank = schema is None or not str(schema).strip()
    return Names(None if is_blank else clean_name(schema, "schema", _LONGEST_NAME))


def checkpointer_tables(prefix: str) -> list[Table]:
    number = "bigint NOT NULL"
    return [
        Table(
            f"{prefix}_rows",
            dict.fromkeys(("owner", "section", "id", "part"), _KEY)
            | {"note": "text", "body": "bytea"},
            key="owner, section, id DESC, part",
        ),
        Table(
            f"{prefix}_index",
            {"name": _KEY, "stamp": number, "thread_id": _KEY, "detail": _KEY},
            key="name, stamp, thread_id, detail",
            indexes={"thread": "(thread_id)"},
        ),
        Table(
            f"{prefix}_listing",
            {
                "owner": _KEY,
                "scope": "bytea NOT NULL",
                "status": _KEY,
                "stamp": number,
                "kept_for": "float8",
            },
            key="owner, scope",
            indexes={"order": "(scope, status, stamp, owner)"},
        ),
    ]


def chat_tables(name: str) -> list[Table]:
    """The messages, their marks, and the recent clears."""
    clears = {"session": _KEY, "at": "bigint NOT NULL"}
    rows = clears | {"time": "bigint NOT NULL", "id": "bytea NOT NULL", "body": "text"}
    return [
        Table(name, rows, key="session, time, id"),
        Table(f"{name}_marks", rows, key="session, time, id"),
        Table(f"{name}_clears", clears, key="session"),
    ]
