"""What `nappai copy` reads: our checkpointers, and LangGraph's own savers."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.cli.storage import NoTablesError, Storage
from langgraph_nappai.core.errors import NappaiError
from langgraph_nappai.core.steps import run
from langgraph_nappai.transfer.savers import check_columns


class Source(NamedTuple):
    saver: BaseCheckpointSaver[Any]
    thread_ids: list[str] | None = None  # if only these of its threads count


@contextmanager
def open_sources(
    storage: Storage, serde: SerializerProtocol, target: Storage
) -> Iterator[list[Source]]:
    """One of our checkpointers, one of LangGraph's savers or, where a place has both, the two."""
    is_target = str(storage) == str(target)
    with ExitStack() as stack:
        sources, left = [], None
        if (storage.sqlite is storage.postgres is None) or storage.has_checkpoints():
            ours, _ = stack.enter_context(storage.open(serde, transcripts=True))
            left = run(ours.threads.backend.left_by_other_saver())
            sources = [] if is_target else [Source(ours)]
            if is_target and not run(ours.threads.backend.other_savers_tables()):
                raise ValueError(f"the source and the target are both {target}")
        if left != []:
            opening = _postgres if storage.postgres else _langgraph_sqlite
            sources.append(Source(stack.enter_context(opening(storage, serde)), left))
        yield sources


@contextmanager
def _postgres(storage: Storage, serde: SerializerProtocol) -> Iterator[BaseCheckpointSaver[Any]]:
    try:
        from langgraph.checkpoint.postgres import PostgresSaver
    except ImportError:
        raise NappaiError(
            'first pip install langgraph-checkpoint-postgres "psycopg[binary]"'
        ) from None
    with storage.postgres_connection() as connection:
        yield PostgresSaver(connection, serde=serde)


@contextmanager
def _langgraph_sqlite(
    storage: Storage, serde: SerializerProtocol
) -> Iterator[BaseCheckpointSaver[Any]]:
    file = Path(str(storage))
    with closing(
        sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, check_same_thread=False)
    ) as db:
        columns = db.execute("SELECT name FROM pragma_table_info('checkpoints')").fetchall()
        if not columns:
            raise NoTablesError(f"{file} has no tables of a checkpointer")
        check_columns(columns)
        try:
            from langgraph.checkpoint.sqlite import SqliteSaver
        except ImportError:
            raise NappaiError("first pip install langgraph-checkpoint-sqlite") from None
        # The saver switches a file to WAL mode, which would fail on one that is opened read-only.
        db.set_authorizer(
            lambda _, name, *__: (
                sqlite3.SQLITE_IGNORE if name == "journal_mode" else sqlite3.SQLITE_OK
            )
        )
        yield SqliteSaver(db, serde=serde)
