"""A checkpointer's tables in SQLite, and the step from those of release 0.2."""

from __future__ import annotations

from langgraph_nappai.backends.sql.statements import NO_CHECKPOINTS, UNKNOWN, Dialect, Statements
from langgraph_nappai.backends.sqlite.database import LIVE, NOW, Schema

_STOCK_TABLES = (
    "SELECT name FROM sqlite_master WHERE name IN ('checkpoints', 'writes') "
    "AND sql LIKE '%thread_id%' AND (sql LIKE '%checkpoint_id%' OR sql LIKE '%thread_ts%') "
    "ORDER BY name"
)

_TABLES = {
    "nappai_rows": "at INTEGER, owner TEXT, section TEXT, id TEXT, part TEXT, note TEXT, "
    "body BLOB, UNIQUE (owner, section, id, part DESC)",
    "nappai_index": "at INTEGER, name TEXT, stamp INTEGER, thread_id TEXT, detail TEXT, "
    "UNIQUE (name, stamp, thread_id, detail)",
    "nappai_listing": "owner TEXT, scope BLOB, status TEXT, stamp INTEGER, kept_for REAL, "
    "UNIQUE (owner, scope)",
}
_INDEXES = (
    "CREATE INDEX IF NOT EXISTS nappai_listing_order "
    "ON nappai_listing (scope, status, stamp, owner)",
    "CREATE INDEX IF NOT EXISTS nappai_index_thread ON nappai_index (thread_id)",
)
# Version 1 had a table of threads, and in its index an entry named "@scope:status" for each.
_STATUS = (
    f"CASE unfinished WHEN 0 THEN 'finished' WHEN 1 THEN '{UNKNOWN}' ELSE '{NO_CHECKPOINTS}' END"
)
_FILL_FROM_VERSION_1 = (
    f"INSERT INTO nappai_listing SELECT expires, 't' || thread_id, x'', {_STATUS}, stamp, NULL "
    f"FROM nappai_threads WHERE {LIVE}",
    f"""INSERT INTO nappai_listing
    SELECT nullif(until, 9e99), 't' || thread_id, scope, {_STATUS}, coalesce(stamp, listed),
        CASE WHEN is_kept THEN coalesce(nullif(until, 9e99) - coalesce(expires, {NOW}), 0) END
    FROM (
        SELECT thread_id, CAST(substr(name, 2, instr(name, ':') - 2) AS BLOB) AS scope,
            max(coalesce(expires, 9e99)) AS until, max(stamp) AS listed,
            max(name LIKE '%:kept') AS is_kept
        FROM nappai_index WHERE name LIKE '@%' AND {LIVE} GROUP BY 1, 2
    ) LEFT JOIN nappai_threads USING (thread_id) WHERE true
    ON CONFLICT (owner, scope)
    DO UPDATE SET expires = excluded.expires, kept_for = excluded.kept_for
    """,
)
_RETIRE_VERSION_1 = (
    "DROP TRIGGER nappai_rows_erased",
    "DROP TABLE nappai_threads",
    "DROP TABLE nappai_erasures",
    "DROP TABLE nappai_leases",
    "DELETE FROM nappai_index WHERE name NOT LIKE 'run:%' AND name != 'complete:keys'",
)
STATEMENTS = Statements(Dialect(NOW, [*_TABLES], "SqliteSaver", _STOCK_TABLES))
SCHEMA = Schema(
    name="checkpoints",
    version=2,
    tables=_TABLES,
    indexes=_INDEXES,
    sweep=STATEMENTS.sweep,
    fill=_FILL_FROM_VERSION_1,
    retire=_RETIRE_VERSION_1,
)
