"""All that the SQL backends ask of a database. A `?` in a statement stands for a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from langgraph_nappai.backends.sql.statements import Statement
from langgraph_nappai.core.steps import Steps


class Connection(Protocol):
    role: str
    location: str  # as `nappai copy` takes it, without any secret
    longest_key: int  # bytes in all columns of a key together

    def describe(self, table: str) -> str:
        """For the audit log."""

    def query(self, sql: str, *values: object) -> Steps[list[Any]]: ...

    def transact(
        self,
        statements: Sequence[Statement],
        condition: Statement | None = None,
        *,
        key: str | None = None,
        removes: bool = False,
    ) -> Steps[bool]:
        """Do all or nothing: nothing if `condition` changes no row. Say which it was.

        Transactions with one `key` take turns, and none overtakes one whose caller was cancelled.
        What one `removes` should leave no trace.
        """

    def identity(self) -> Steps[str]:
        """One word that differs for any other tables, and for those that were made again."""

    def has_tables(self) -> Steps[bool]: ...

    def close(self) -> Steps[None]: ...
