"""Running transactions on a pool. Those of async callers go in groups, on other OS threads."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeAlias

import psycopg

from langgraph_nappai.backends.postgres import wire
from langgraph_nappai.backends.postgres.pools import Pool
from langgraph_nappai.backends.postgres.wire import Rows
from langgraph_nappai.backends.sql.statements import Statement
from langgraph_nappai.core.steps import Steps, Wait, outcome, promise

_WORKERS = 8
_LANES = 2  # the groups that run at once, unless they are held up
_HELD_UP = 0.25  # seconds
_LARGEST_GROUP = 32  # each job holds a lock until its group ends
_NO_LONG_WAIT: Statement = (f"SET LOCAL lock_timeout = {_HELD_UP * 1000:.0f}", ())


class Job(NamedTuple):
    """Statements that are one transaction. The last may give rows."""

    statements: Sequence[Statement]
    key: str = ""  # of the lock that it takes
    is_sweep: bool = False  # it goes alone, sees one moment, and gives way to locks


_Group: TypeAlias = list[tuple[Job, Future[Rows]]]


class Runner:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lanes = threading.Semaphore(_LANES)
        self._waiting: SimpleQueue[tuple[Job, Future[Rows]]] = SimpleQueue()
        self._abandoned: dict[Future[Rows], str] = {}  # jobs of cancelled callers, with their keys
        self._workers = ThreadPoolExecutor(_WORKERS, "nappai-postgres")

    def run(self, job: Job) -> Steps[Rows]:
        self._pool.note_caller()
        for earlier, key in self._abandoned.copy().items():
            if key and key == job.key:  # or it might land later, and undo this one
                with suppress(Exception):
                    yield from outcome(earlier)
        rows: Rows = yield Wait(lambda: self._together([job])[0], lambda: self._in_group(job))
        return rows

    def _together(self, jobs: list[Job]) -> list[Rows]:
        gives_way = len(jobs) > 1 or jobs[0].is_sweep
        statements, ends = [_NO_LONG_WAIT] if gives_way else [], []
        for job in jobs:
            statements += job.statements
            ends.append(len(statements) - 1)
        isolation = "REPEATABLE READ" if jobs[0].is_sweep else "READ COMMITTED"
        with self._pool.connection() as db:
            answers = wire.transact(db, statements, self._pool.check_on_server, isolation)
        return [answers[end] for end in ends]

    async def _in_group(self, job: Job) -> Rows:
        """Group commit: what gathers while the lanes are busy goes together."""
        result: Future[Rows] = promise()
        if job.is_sweep:
            self._workers.submit(self._settle, [(job, result)])
        else:
            self._waiting.put((job, result))
            self._workers.submit(self._serve)
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._abandoned[result] = job.key
            result.add_done_callback(self._abandoned.pop)
            raise

    def _serve(self) -> None:
        has_lane = not self._waiting.empty() and self._lanes.acquire(timeout=_HELD_UP)
        group: _Group = []
        with suppress(Empty):
            while len(group) < _LARGEST_GROUP:
                group.append(self._waiting.get_nowait())
        group.sort(key=lambda one: one[0].key)  # so that two groups take their locks in one order
        if group:
            self._settle(group)
        if has_lane:
            self._lanes.release()

    def _settle(self, group: _Group) -> None:
        """If one job of several fails or waits for a lock, each goes alone."""
        try:
            answers = self._together([job for job, _ in group])
        except Exception as error:
            is_everyones = isinstance(error, psycopg.OperationalError) and not error.sqlstate
            for job, result in group:
                if is_everyones or len(group) == 1:
                    result.set_exception(error)
                else:
                    self._workers.submit(self._settle, [(job, result)])
        else:
            for (_, result), rows in zip(group, answers, strict=True):
                result.set_result(rows)
