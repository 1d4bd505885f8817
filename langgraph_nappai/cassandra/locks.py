"""Where leases are kept on Cassandra: a row for each, changed by conditional writes."""

from __future__ import annotations

from langgraph_nappai.cassandra.database import Database
from langgraph_nappai.cassandra.layout import owner_key, statement
from langgraph_nappai.checkpoint import lease
from langgraph_nappai.steps import Steps

_READ = statement("SELECT holder, TTL(holder) FROM {locks} WHERE owner = ?")
_SWAP = statement("UPDATE {locks} USING TTL ? SET holder = ? WHERE owner = ? IF holder = ?")


class CassandraLeaseStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, name: str) -> Steps[tuple[str | None, int]]:
        rows = yield from self._database.query(_READ, owner_key(name))
        text, life = rows[0] if rows else (None, 0)
        return text, life or 1  # written back, a TTL of 0 would mean for ever

    def swap(self, name: str, old: str | None, new: str | None, life: int) -> Steps[str | None]:
        [(applied, *found)] = yield from self._database.query(
            _SWAP, life, new, owner_key(name), old
        )
        return new if applied else next(iter(found), None)


class Lease(lease.Lease):
    def __init__(self, database: Database, thread_id: str) -> None:
        super().__init__(CassandraLeaseStore(database), thread_id)
