"""Threads in SQL. A commit is one transaction, which goes through only while its claim is there."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from langgraph_nappai.backends.sql.connection import Connection
from langgraph_nappai.backends.sql.statements import (
    IMPORTED,
    NO_CHECKPOINTS,
    ROWS_PER_STATEMENT,
    UNKNOWN,
    Statement,
    Statements,
)
from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.backends.stored.backend import COMPLETE, StoredBackend, run_name
from langgraph_nappai.backends.stored.hold import Commit, StoredHold, label_row, labels_life
from langgraph_nappai.backends.stored.rows import CHECKPOINTS, CLAIMS, Change, Delete, Put, Row
from langgraph_nappai.backends.stored.thread import StoredThread
from langgraph_nappai.checkpoint.backend import Hold, Position, Purpose, Thread, ThreadSearch
from langgraph_nappai.checkpoint.status import STATUSES
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import UnreadableError
from langgraph_nappai.core.steps import DONE, Steps, ready
from langgraph_nappai.format.records import Label


class SqlBackend(StoredBackend):
    def __init__(
        self, database: Connection, sql: Statements, ttl: float, indexed: set[str], keeps_last: bool
    ) -> None:
        super().__init__(ttl, indexed, keeps_last)
        self.database = database
        self.sql = sql
        self._may_have_stock = True

    def hold(self, thread_id: str, purpose: Purpose) -> Hold:
        if self.cache.get(thread_id) is None:  # or else it has passed already
            inputs.check_key(thread_id, "thread_id")
        return SqlHold(self, thread_id, purpose)

    def ticket(self) -> Steps[int]:
        return ready(now())

    def read_rows(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        id, part = cursor or (CLAIMS + "~", "")
        values = (owner, section, bottom, min(top, id), id, part, limit)
        found = yield from self.database.query(self.sql.read, *values)
        return list(map(Row._make, found)), found[-1][:2] if len(found) == limit else None

    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str
    ) -> Steps[list[tuple[str, Row]]]:
        sql = self.sql.read_sections.format(", ".join("?" * len(sections)))
        found = yield from self.database.query(sql, owner, bottom, top, *sections)
        return [(section, Row(*row)) for section, *row in found]

    def read_bodies(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, bytes]]]:
        sql = self.sql.read_bodies.format(", ".join("?" * len(sections)))
        return self.database.query(sql, owner, bottom, top, *sections)

    def label(self, thread: Thread, labels: Mapping[str, Label]) -> Steps[None]:
        owner, sql = layout.THREAD + thread.id, self.sql
        life = labels_life(thread.header, 0, has_rows=thread.latest is not None)
        rows = [label_row(part, label, life) for part, label in labels.items()]
        statements = [*self.statements(owner, rows)]
        if not thread.header.is_legacy:  # whose scopes have no labels yet
            statements.append((sql.unlist_scopes, [owner]))
        statements.append((sql.list_scopes, [owner]))
        yield from self.database.transact(statements, (sql.is_listed, [owner]), key=owner)

    def find(
        self, search: ThreadSearch, before: Position | None, limit: int
    ) -> Steps[tuple[list[Position], bool]]:
        scope = (yield from self._usable_scope(search)) if search.scopes else None
        statuses: list[str] = [search.status] if search.status else [*STATUSES]
        if search.include_expired:  # one that has just expired is still under its last status
            statuses = [*STATUSES, NO_CHECKPOINTS]
        statuses.append(UNKNOWN)
        start = (
            (before.stamp, layout.THREAD + before.thread_id)
            if before
            else (-1 if search.oldest_first else 2**62, "")
        )
        values = [v for one in statuses for v in ((scope or "").encode(), one, *start, limit)]
        found = yield from self.database.query(
            self.sql.page(len(statuses), search.oldest_first), *values, limit
        )
        return [Position(stamp, owner[1:]) for stamp, owner in found], len(found) == limit

    def count(self, search: ThreadSearch, limit: int) -> Steps[dict[str, int] | None]:
        scope = (yield from self._usable_scope(search)) if search.scopes else ""
        if scope is None:
            return None
        counts = {}
        for status in (UNKNOWN, *STATUSES):
            [(counts[status],)] = yield from self.database.query(
                self.sql.count, scope.encode(), status, limit
            )
        return None if counts.pop(UNKNOWN) else counts

    def check_is_whole(self, thread: Thread) -> Steps[None]:
        yield from super().check_is_whole(thread)
        if not (thread.latest or thread.header.stamp) and (
            tables := (yield from self.other_savers_tables())
        ):
            query = self.sql.left_by_stock.format(tables[0]) + " AND thread_id = ?"
            if (yield from self.database.query(query, thread.id)):
                saver, place = self.sql.dialect.stock_saver, self.database.location
                raise UnreadableError(
                    f"thread {thread.id!r} is in the tables of LangGraph's {saver}. Bring its "
                    f"threads over once, with `nappai copy --from {place} --to {place}` "
                    f"or with copy_threads(the {saver}, this checkpointer)"
                )

    def left_by_other_saver(self) -> Steps[list[str]]:
        tables = yield from self.other_savers_tables()
        found = (
            (yield from self.database.query(self.sql.left_by_stock.format(tables[0])))
            if tables
            else []
        )
        return [str(thread_id) for (thread_id,) in found]

    def other_savers_metadata(self) -> Steps[dict[str, Any]]:
        tables = yield from self.other_savers_tables()
        found = (
            (yield from self.database.query(self.sql.first_of_stock.format(tables[0])))
            if tables
            else []
        )
        return {
            str(id): one if isinstance(one, dict) else json.loads(one or "{}") for id, one in found
        }

    def other_savers_tables(self) -> Steps[list[str]]:
        """They may be dropped at any time, but none are made once this class is in use."""
        found = (
            (yield from self.database.query(self.sql.dialect.stock_tables))
            if self._may_have_stock
            else []
        )
        self._may_have_stock = bool(found)
        return [name for (name,) in found]

    def state_owners(self) -> Steps[list[str]]:
        return [owner[1:] for (owner,) in (yield from self.database.query(self.sql.state_owners))]

    def identity(self) -> Steps[str | None]:
        return self.database.identity()

    def has_tables(self) -> Steps[bool]:
        return self.database.has_tables()

    def close(self) -> Steps[None]:
        yield from super().close()
        yield from self.database.close()

    def statements(self, owner: str, changes: Sequence[Change]) -> Iterator[Statement]:
        puts = []
        for change in changes:
            if isinstance(change, Put):
                puts.append(change)
                continue
            values = [one for one in (change.section, change.id, change.part) if one is not None]
            terms = ("section = ?", "id <= ?" if change.and_below else "id = ?", "part = ?")
            yield self.sql.delete + " AND ".join(terms[: len(values)]), (owner, *values)
        # Each statement gives up the interpreter's lock, which is slow to get back during a run.
        puts = list({(put.section, put.id, put.part): put for put in puts}.values())
        for start in range(0, len(puts), ROWS_PER_STATEMENT):
            some = puts[start : start + ROWS_PER_STATEMENT]
            yield self.sql.put[len(some)], [value for put in some for value in (owner, *put)]

    def _read_state_heads(self, thread_id: str | None) -> Steps[list[Row]]:
        if thread_id is None:
            found = yield from self.database.query(self.sql.read_shared)
        else:
            found = yield from self.database.query(self.sql.read_states, layout.THREAD + thread_id)
        return list(map(Row._make, found))

    def _write_state_rows(
        self, owner: str, changes: list[Change], replaced: Row | None, hold: Hold | None
    ) -> Steps[None]:
        statements = [*self.statements(owner, changes)]
        if isinstance(hold, SqlHold):
            return (yield from hold.transact(statements, removes=True))
        yield from self.database.transact(statements, key=owner, removes=True)

    def _read_index(self, name: str) -> Steps[list[tuple[str, str]]]:
        return self.database.query(self.sql.read_index, name)

    def _write_keys(self, keys: Iterable[str]) -> Steps[None]:
        entries = [(self.sql.put_entry, (COMPLETE, "", key)) for key in sorted(keys)]
        yield from self.database.transact(entries)

    def _has_threads(self) -> Steps[bool]:
        return bool((yield from self.database.query(self.sql.any_thread)))


class SqlHold(StoredHold):
    _backend: SqlBackend

    def transact(
        self, statements: Sequence[Statement], removes: bool = False, last: Commit | None = None
    ) -> Steps[None]:
        """This also renews the claim, unless it is the `last` commit, which gives that up."""
        claim, backend = self._own_claim(), self._backend
        values = (claim.note, claim.life, self._owner, self._id)
        renewal = backend.sql.renew_claim, values
        storing = backend.database.transact(statements, renewal, key=self._owner, removes=removes)
        if not (yield from storing):
            found = yield from self._read_header()
            # A connection may break just as a commit lands, which is then sent again.
            if not (last and (found.header, found.ledger.holder) == (last.header, self._tag)):
                raise self._lost(found)

    def _fitted(self, row: Put) -> Put:
        key, longest = (
            self._owner + row.section + row.id + row.part,
            self._backend.database.longest_key,
        )
        if 4 * len(key) > longest and (size := len(key.encode())) > longest:
            raise ValueError(
                f"thread_id, checkpoint_ns and checkpoint_id have {size:,} bytes together, "
                f"the limit is {longest:,}"
            )
        return Put(row.section, row.id, row.part, None, row.body)

    def _write_claim(self, claim: Change) -> Steps[None]:
        return self._write([claim])

    def _take_over(self, thread: StoredThread, claims: list[layout.Claim]) -> Steps[None]:
        return self._write([Delete(CHECKPOINTS, CLAIMS, claim.id) for claim in claims])

    def _renew(self) -> Steps[None]:
        return DONE if self._is_released else self.transact([])

    def _verify(self, has_just_sent: bool) -> Steps[None]:
        if not has_just_sent:
            found = yield from self._read_header()
            if self._id not in found.claims:
                raise self._lost(found)
            self._take_labels(found)

    def _send(self, commit: Commit, releasing: bool) -> Steps[layout.Ledger]:
        sql, owner, thread = self._backend.sql, self._owner, self.thread
        statements: list[Statement] = []
        if commit.clears:
            statements += [(sql.clear, [owner]), (sql.delete_entries, [thread.id])]
        if commit.epoch:
            statements.append((sql.clear_states, [owner]))
        if commit.clears:
            statements += yield from self._beside_stock(commit)
        header_rows = self._header_rows(commit, 0)
        changes = [*commit.changes, *header_rows]
        if releasing:
            changes.append(self._no_claim())
        statements += self._backend.statements(owner, changes)
        if self._stored.is_legacy:  # whose rows each expired by themselves
            statements.append((sql.keep_rows, [owner]))
        labels = self._label_rows(commit, 0)
        for row in labels:
            seen = thread.rows.get(row.part or "")
            if isinstance(row, Put):
                statements.append((sql.put_label, (owner, *row, seen and seen.note)))
            elif seen:
                statements.append((sql.delete_label, (owner, row.part, seen.note)))
        statements += self._listing(commit, is_relabelled=bool(labels))
        statements += [(sql.delete_entry, (run_name(id), thread.id)) for id in commit.ended_runs]
        statements += [(sql.put_entry, (run_name(id), thread.id, "")) for id in commit.new_runs]
        removes = commit.clears or any(isinstance(one, Delete) for one in commit.changes)
        yield from self.transact(statements, removes, commit if releasing else None)
        self._note_rows([*header_rows, *labels])
        return commit.ledger

    def _beside_stock(self, commit: Commit) -> Steps[list[Statement]]:
        """A delete erases a stock saver's copy too. After a copy, that no longer counts."""
        tables, id = (yield from self._backend.other_savers_tables()), self.thread.id
        if commit.epoch:
            erased = [(f"DELETE FROM {table} WHERE thread_id = ?", [id]) for table in tables]
            return [*erased, (self._backend.sql.delete_entry, (IMPORTED, id))]
        return (
            [(self._backend.sql.put_entry, (IMPORTED, id, ""))]
            if tables and commit.has_rows
            else []
        )

    def _listing(self, commit: Commit, is_relabelled: bool) -> list[Statement]:
        sql, owner, header, before = self._backend.sql, self._owner, commit.header, self._stored
        if header.is_legacy and commit.has_rows:
            return []
        fields = (header.status or NO_CHECKPOINTS, header.stamp, header.kept_for)
        if commit.is_empty:
            return [(sql.unlist, [owner])]
        if header.is_legacy:  # its scopes have no labels from which to list it anew
            return [(sql.relist, (*fields, owner))]
        if self._starts_life(commit) or before.is_legacy or is_relabelled:
            listed = (sql.list, (owner, b"", *fields, labels_life(header, 0, commit.has_rows)))
            return [(sql.unlist, [owner]), listed, (sql.list_scopes, [owner])]
        is_moved = header.status != "pending" and header.stamp != before.stamp
        if is_moved or (header.status, header.kept_for) != (before.status, before.kept_for):
            return [(sql.relist, (*fields, owner))]
        return []

    def _write(self, changes: list[Change]) -> Steps[None]:
        statements = [*self._backend.statements(self._owner, changes)]
        yield from self._backend.database.transact(statements, key=self._owner)
