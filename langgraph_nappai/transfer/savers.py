"""Reading other savers, one checkpoint at a time.

The saver contract has only `list`, which loads every checkpoint, stops at the first that cannot
be read, and leaves out the paths that order a step's tasks. So LangGraph's own savers are asked
for their keys directly.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core import private
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import DONE, Steps, Wait, ready
from langgraph_nappai.format.records import Place
from langgraph_nappai.transfer.absent_classes import keeping_them

T = TypeVar("T")
Rows = list[tuple[Any, ...]]


def reader_of(saver: BaseCheckpointSaver[Any], target: SerializerProtocol) -> SaverReader:
    if isinstance(saver, InMemorySaver):
        return _RamReader(keeping_them(saver, target))
    # By name, as their packages need not be installed.
    for kind in type(saver).__mro__:
        if kind.__module__.startswith("langgraph.checkpoint.") and kind.__name__ in _SQL_READERS:
            is_async = kind.__name__.startswith("Async")
            return _SQL_READERS[kind.__name__](keeping_them(saver, target), is_async)
    return SaverReader(saver)


def check_columns(columns: Rows) -> None:
    if ("thread_ts",) in columns:
        raise StorageError(
            "this file is from before LangGraph 0.2, and SqliteSaver cannot read it any more. "
            "With the release that wrote it, export each thread's state; "
            "then store that here with update_state"
        )


def either(blocking: Callable[[], T], awaiting: Callable[[], Awaitable[T]]) -> Steps[T]:
    async def prefer_awaiting() -> T:
        try:
            return await awaiting()
        except NotImplementedError:
            return await asyncio.to_thread(blocking)

    result: T = yield Wait(blocking, prefer_awaiting)
    return result


class SaverReader:
    """Any saver, through the contract alone."""

    def __init__(self, saver: Any) -> None:
        self.followed_nodes: set[str] | None = None  # see `old_checkpoints`
        self._saver = saver

    def check(self) -> Steps[None]:
        """Raise if none of its threads can be read."""
        return DONE

    def thread_ids(self) -> Steps[list[str]]:
        found = yield from self._distinct(None, lambda where: str(where["thread_id"]))
        return sorted(found)

    def places(self, thread_id: str) -> Steps[list[Place]]:
        return self._distinct(
            {"configurable": {"thread_id": thread_id}},
            lambda where: (where.get("checkpoint_ns", ""), where["checkpoint_id"]),
        )

    def task_paths(self, thread_id: str) -> Steps[dict[str, str]]:
        """By task id, as far as they are known."""
        return ready({})

    def checkpoint(self, thread_id: str, place: Place) -> Steps[CheckpointTuple | None]:
        saver, config = self._saver, self._config(thread_id, place)
        return either(lambda: saver.get_tuple(config), lambda: saver.aget_tuple(config))

    def transcript(self, config: RunnableConfig, ref: Any) -> Steps[Any]:
        return either(
            lambda: self._saver.get_transcript(config=config, ref=ref),
            lambda: self._saver.aget_transcript(config=config, ref=ref),
        )

    def _config(self, thread_id: Any, place: Place) -> RunnableConfig:
        where = {"thread_id": thread_id, "checkpoint_ns": place[0], "checkpoint_id": place[1]}
        return {"configurable": where}

    def _distinct(
        self, config: RunnableConfig | None, key: Callable[[dict[str, Any]], T]
    ) -> Steps[list[T]]:
        def blocking() -> list[T]:
            return list({key(one.config["configurable"]) for one in self._saver.list(config)})

        async def awaiting() -> list[T]:
            listed = self._saver.alist(config)
            return list({key(one.config["configurable"]) async for one in listed})

        return either(blocking, awaiting)


class _RamReader(SaverReader):
    """Its dicts gain an entry for each thread that is looked up, and an id may be a number."""

    def __init__(self, saver: InMemorySaver) -> None:
        super().__init__(saver)
        threads = list(saver.storage.items())
        self._keys = {str(key): key for key, thread in threads if any(list(thread.values()))}

    def thread_ids(self) -> Steps[list[str]]:
        return ready(sorted(self._keys))

    def places(self, thread_id: str) -> Steps[list[Place]]:
        thread = self._saver.storage.get(self._keys.get(thread_id), {})
        return ready([(ns, id) for ns, ids in list(thread.items()) for id in list(ids)])

    def task_paths(self, thread_id: str) -> Steps[dict[str, str]]:
        places = yield from self.places(thread_id)
        steps = (self._saver.writes.get((self._keys[thread_id], *one), {}) for one in places)
        return {task_id: path for step in steps for task_id, _, _, path in list(step.values())}

    def _config(self, thread_id: Any, place: Place) -> RunnableConfig:
        return super()._config(self._keys[thread_id], place)


class _SqlReader(SaverReader):
    _PLACES: str
    _PATHS: str

    def __init__(self, saver: Any, is_async: bool) -> None:
        super().__init__(saver)
        self._is_async = is_async

    def thread_ids(self) -> Steps[list[str]]:
        rows = yield from self._query("SELECT DISTINCT thread_id FROM checkpoints")
        return sorted(str(id) for (id,) in rows)

    def places(self, thread_id: str) -> Steps[list[Place]]:
        rows = yield from self._query(self._PLACES, thread_id)
        return [(ns, id) for ns, id in rows]

    def task_paths(self, thread_id: str) -> Steps[dict[str, str]]:
        rows = yield from self._query(self._PATHS, thread_id)
        return {str(task_id): path for task_id, path in rows}

    def _query(self, sql: str, *values: str) -> Steps[Rows]:
        def blocking() -> Rows:
            if self._is_async:
                raise TypeError(f"{type(self._saver).__name__} is async: use acopy_threads")
            return self._select(sql, values)

        def awaiting() -> Awaitable[Rows]:
            return self._aselect(sql, values) if self._is_async else asyncio.to_thread(blocking)

        rows: Rows = yield Wait(blocking, awaiting)
        return rows

    def _select(self, sql: str, values: tuple[str, ...]) -> Rows:
        raise NotImplementedError

    async def _aselect(self, sql: str, values: tuple[str, ...]) -> Rows:
        raise NotImplementedError


class _SqliteReader(_SqlReader):
    _PLACES = "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ?"
    _PATHS = "SELECT DISTINCT task_id, task_path FROM writes WHERE thread_id = ?"

    def check(self) -> Steps[None]:
        check_columns((yield from self._query("SELECT name FROM pragma_table_info('checkpoints')")))

    def task_paths(self, thread_id: str) -> Steps[dict[str, str]]:
        columns = yield from self._query("SELECT name FROM pragma_table_info('writes')")
        if ("task_path",) not in columns:  # an older release made the file
            return {}
        return (yield from super().task_paths(thread_id))

    def _select(self, sql: str, values: tuple[str, ...]) -> Rows:
        with self._saver.cursor(transaction=False) as cursor:
            return [tuple(row) for row in cursor.execute(sql, values)]

    async def _aselect(self, sql: str, values: tuple[str, ...]) -> Rows:
        await self._saver.setup()
        async with self._saver.lock:
            return [tuple(row) for row in await self._saver.conn.execute_fetchall(sql, values)]


class _PostgresReader(_SqlReader):
    _PLACES = "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = %s"
    _PATHS = "SELECT DISTINCT task_id, task_path FROM checkpoint_writes WHERE thread_id = %s"

    def _select(self, sql: str, values: tuple[str, ...]) -> Rows:
        with private.postgres_cursor(self._saver) as cursor:
            cursor.execute(sql, values)
            return [tuple(row.values()) for row in cursor.fetchall()]

    async def _aselect(self, sql: str, values: tuple[str, ...]) -> Rows:
        async with private.postgres_cursor(self._saver) as cursor:
            await cursor.execute(sql, values)
            return [tuple(row.values()) for row in await cursor.fetchall()]


_SQL_READERS: dict[str, type[_SqlReader]] = {
    "SqliteSaver": _SqliteReader,
    "AsyncSqliteSaver": _SqliteReader,
    "PostgresSaver": _PostgresReader,
    "AsyncPostgresSaver": _PostgresReader,
}
