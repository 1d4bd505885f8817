"""The SQL of a checkpointer, written once for every dialect.

Each table has the column `expires`, in seconds since 1970, where NULL is for ever.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph_nappai.backends.stored.rows import (
    ALIVE,
    BORN,
    CHECKPOINTS,
    CLAIM_OUTLIVES,
    CLAIMS,
    EPOCH,
    HEADER,
    LABEL,
    SHARED,
    STATES,
    THREAD,
)

Statement = tuple[str, Sequence[Any]]

# In the column `status`, besides a thread's statuses.
NO_CHECKPOINTS = "none"
UNKNOWN = "unknown"  # of a thread of an older format that has not finished

IMPORTED = "imported"  # in the index: the threads that were copied from a stock saver beside it

ROWS_PER_STATEMENT = 50
SWEPT_AT_ONCE = 2000  # rows of a table, so that other writers do not wait long
_THREADS_SWEPT_AT_ONCE = 100


class Dialect(NamedTuple):
    now: str  # an expression for the seconds since 1970
    tables: Sequence[str]  # of rows, of the index, and of the listing
    stock_saver: str  # the class of LangGraph's that may have tables in the same place
    stock_tables: str  # a query for the names of those, the table of checkpoints first


class Statements:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, now = dialect, dialect.now
        rows, index, listing = dialect.tables
        expiry, live = f"{now} + nullif(?, 0)", f"(expires IS NULL OR expires > {now})"
        root = f"section = '{CHECKPOINTS}'"
        in_header = f"{root} AND id = '{HEADER}'"
        keys = f"id, part, note, expires - {now}, 0"

        self.read = (
            f"SELECT {keys}, body FROM {rows} WHERE owner = ? AND section = ? AND id >= ? "
            f"AND id <= ? AND NOT (id = ? AND part <= ?) AND {live} ORDER BY id DESC, part LIMIT ?"
        )
        in_sections = (
            f"FROM {rows} WHERE owner = ? AND id BETWEEN ? AND ? "
            f"AND section IN ({{}}) AND {live} ORDER BY section DESC, id DESC, part"
        )
        self.read_sections = f"SELECT section, {keys}, body {in_sections}"
        self.read_bodies = f"SELECT section, body {in_sections}"
        states = f"SELECT {keys}, NULL FROM {rows} WHERE section = '{STATES}' AND {live}"
        self.read_states = f"{states} AND owner = ?"
        self.read_shared = f"{states} AND owner >= '{SHARED}' AND owner < '{chr(ord(SHARED) + 1)}'"

        self.state_owners = (
            f"SELECT DISTINCT owner FROM {rows} WHERE section = '{STATES}' AND owner >= '{THREAD}'"
        )
        self.first_of_stock = (
            "SELECT thread_id, metadata FROM {} "
            "WHERE checkpoint_ns = '' AND parent_checkpoint_id IS NULL"
        )
        self.left_by_stock = (
            f"SELECT DISTINCT thread_id FROM {{}} AS stock WHERE NOT EXISTS (SELECT 1 FROM {index} "
            f"WHERE name = '{IMPORTED}' AND stamp = 0 AND thread_id = stock.thread_id) "
            f"AND NOT EXISTS (SELECT 1 FROM {listing} WHERE owner = '{THREAD}' || stock.thread_id "
            f"AND status != '{NO_CHECKPOINTS}')"
        )

        insert = f"INSERT INTO {rows} (owner, section, id, part, note, body, expires) VALUES "
        row = f"(?, ?, ?, ?, ?, ?, {expiry})"
        or_update = (
            " ON CONFLICT (owner, section, id, part) DO UPDATE "
            "SET note = excluded.note, body = excluded.body, expires = excluded.expires"
        )
        counts = range(1, ROWS_PER_STATEMENT + 1)
        self.put = {count: insert + ", ".join([row] * count) + or_update for count in counts}
        self.put_label = f"{self.put[1]} WHERE {rows}.note = ?"
        self.delete = f"DELETE FROM {rows} WHERE owner = ? AND "
        self.delete_label = f"{self.delete} {in_header} AND part = ? AND note = ?"
        self.renew_claim = (
            f"UPDATE {rows} SET note = ?, expires = {expiry} "
            f"WHERE owner = ? AND {root} AND id = '{CLAIMS}' AND part = ?"
        )
        own_rows = f"id != '{CLAIMS}' AND NOT (id = '{HEADER}' AND part = '{EPOCH}')"
        self.clear = f"{self.delete} section < '{STATES}' AND {own_rows}"
        self.clear_states = f"{self.delete} section >= '{STATES}'"
        self.keep_rows = (
            f"UPDATE {rows} SET expires = NULL WHERE owner = ? AND section < '{STATES}' "
            f"AND {own_rows} AND NOT (id = '{HEADER}' AND part = '{ALIVE}') AND expires IS NOT NULL"
        )

        # A thread has a row in the listing for each of its scopes, and one with the empty scope.
        self.unlist = f"DELETE FROM {listing} WHERE owner = ?"
        self.unlist_scopes = f"{self.unlist} AND length(scope) > 0"
        columns = f"INSERT INTO {listing} (owner, scope, status, stamp, kept_for, expires)"
        self.list = f"{columns} VALUES (?, ?, ?, ?, ?, {expiry})"
        self.list_scopes = (
            f"{columns} SELECT owner, body, status, stamp, kept_for, {listing}.expires "
            f"FROM {listing} JOIN {rows} USING (owner) WHERE owner = ? AND length(scope) = 0 "
            f"AND {in_header} AND part LIKE '{LABEL}%' AND length(body) > 0 ON CONFLICT DO NOTHING"
        )
        self.relist = f"UPDATE {listing} SET status = ?, stamp = ?, kept_for = ? WHERE owner = ?"
        self.is_listed = f"UPDATE {listing} SET stamp = stamp WHERE owner = ? AND length(scope) = 0"
        listed = f"FROM {listing} WHERE scope = ? AND status = ? AND {live}"
        self._page = (
            f"SELECT * FROM (SELECT stamp, owner {listed} AND (stamp, owner) {{follows}} (?, ?) "
            "ORDER BY stamp {order}, owner {order} LIMIT ?) AS page"
        )
        self.count = (
            f"SELECT count(*) FROM (SELECT 1 {listed} AND NOT EXISTS (SELECT 1 FROM {rows} "
            f"WHERE owner = {listing}.owner AND {in_header} AND part = '{ALIVE}' "
            f"AND expires <= {now}) LIMIT ?) AS found"
        )
        self.any_thread = f"SELECT owner FROM {listing} LIMIT 1"

        self.read_index = f"SELECT thread_id, detail FROM {index} WHERE name = ? AND {live}"
        self.put_entry = (
            f"INSERT INTO {index} (name, stamp, thread_id, detail) VALUES (?, 0, ?, ?) "
            "ON CONFLICT (name, stamp, thread_id, detail) DO UPDATE SET expires = NULL"
        )
        self.delete_entry = f"DELETE FROM {index} WHERE name = ? AND stamp = 0 AND thread_id = ?"
        self.delete_entries = f"DELETE FROM {index} WHERE thread_id = ? AND name LIKE 'run:%'"

        # Each takes the time as `:now`. A thread has expired once its ALIVE row has, unless held.
        is_held = (
            f"SELECT 1 FROM {rows} WHERE owner = old.owner AND {root} AND id = '{CLAIMS}' "
            f"AND expires > :now + {CLAIM_OUTLIVES}"
        )
        is_alive_row = f"{in_header} AND part = '{ALIVE}'"
        expired = (
            f"owner IN (SELECT owner FROM {rows} AS old WHERE expires <= :now AND {is_alive_row} "
            f"AND NOT EXISTS ({is_held}) ORDER BY expires, owner LIMIT {_THREADS_SWEPT_AT_ONCE})"
        )
        kept_for = f"(SELECT max(kept_for) FROM {listing} WHERE owner = {rows}.owner)"
        outlasts = f"id = '{HEADER}' AND part NOT IN ('{ALIVE}', '{BORN}', '{EPOCH}')"
        self.sweep = (
            f"DELETE FROM {index} WHERE name LIKE 'run:%' AND thread_id IN "
            f"(SELECT substr(owner, 2) FROM {listing} WHERE {expired})",
            f"DELETE FROM {listing} WHERE {expired} AND kept_for IS NULL",
            f"UPDATE {listing} SET status = '{NO_CHECKPOINTS}', "
            f"expires = :now + nullif(kept_for, 0) WHERE {expired}",
            f"UPDATE {rows} SET expires = :now + nullif({kept_for}, 0) "
            f"WHERE {expired} AND {root} AND {outlasts}",
            f"DELETE FROM {rows} WHERE {expired} AND section < '{STATES}' "
            f"AND NOT (id = '{HEADER}' AND part = '{EPOCH}') "
            f"AND NOT ({outlasts} AND {kept_for} IS NOT NULL)",
            f"DELETE FROM {rows} WHERE (owner, section, id, part) IN (SELECT owner, section, id, "
            f"part FROM {rows} WHERE expires <= :now AND NOT ({is_alive_row}) "
            f"LIMIT {SWEPT_AT_ONCE})",
            f"DELETE FROM {listing} WHERE expires <= :now",
            f"DELETE FROM {index} WHERE expires <= :now",
        )

    def page(self, statuses: int, oldest_first: bool) -> str:
        follows, order = (">", "ASC") if oldest_first else ("<", "DESC")
        one = self._page.format(follows=follows, order=order)
        return " UNION ALL ".join([one] * statuses) + f" ORDER BY 1 {order}, 2 {order} LIMIT ?"
