"""Runs that the page starts. Each goes on in the background, whatever its browser does."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple
from uuid import uuid4

from cachetools import LRUCache

from langgraph_nappai.checkpoint.status import ThreadInfo
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.operating.refusals import Refusals


class Job(NamedTuple):
    id: str
    thread_id: str
    done: str  # what to say once it has ended well
    began: float
    outcome: Future[None]


class Jobs:
    def __init__(self, saver: Checkpointer, graph: Graph, invoke_options: dict[str, Any]) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # the caller's
        self._own_loop = asyncio.new_event_loop()  # one for all, as a model's client keeps to it
        self._saver = saver
        self.graph = graph
        self._options = invoke_options
        self._workers = ThreadPoolExecutor(32, "nappai-ui-run")
        self._known: LRUCache[str, Job] = LRUCache(1000)
        self._guard = threading.Lock()
        self._runner = threading.Thread(target=self._own_loop.run_forever, daemon=True)
        self._runner.start()

    def answer(self, seen: ThreadInfo, answers: dict[str, Any], by: str) -> Job:
        run = self._saver.aanswer(self.graph, seen, answers, by=by, **self._options)
        return self._start(seen, "Your answer was sent.", lambda: self._run(seen, run, answers, by))

    def resume(self, seen: ThreadInfo) -> Job:
        run = self._saver.aresume(self.graph, seen, **self._options)
        return self._start(seen, "The run went on.", lambda: self._run(seen, run, {}, ""))

    def abandon(self, seen: ThreadInfo, by: str) -> Job:
        done = "The turn was abandoned, and the chat can go on."
        return self._start(seen, done, lambda: self._saver.abandon(self.graph, seen, by=by))

    def get(self, id: str) -> Job | None:
        with self._guard:
            return self._known.get(id)

    def close(self) -> None:
        self._workers.shutdown()
        if not self._own_loop.is_closed():
            self._own_loop.call_soon_threadsafe(self._own_loop.stop)
            self._runner.join()
            self._own_loop.close()

    def _start(self, seen: ThreadInfo, done: str, work: Callable[[], Any]) -> Job:
        job = Job(uuid4().hex, seen.thread_id, done, time.time(), self._workers.submit(work))
        with self._guard:
            self._known[job.id] = job
        return job

    def _run(
        self, seen: ThreadInfo, run: Coroutine[Any, Any, Any], answers: dict[str, Any], by: str
    ) -> None:
        """An async run takes nodes and tools of both kinds, but not blocking-only middleware."""
        try:
            asyncio.run_coroutine_threadsafe(run, self.loop or self._own_loop).result()
        except NotImplementedError as error:
            stopped = self._saver.get_thread(seen.thread_id)
            if not (stopped and stopped.status == "error" and "async" in str(error).lower()):
                raise
            refusals = Refusals(seen.thread_id)
            for question in (one for one in seen.interrupts if one.id in answers):
                refusals.add(question, answers[question.id])
            graph, options = refusals.watching(self.graph, self._options)
            # The middleware may have failed ahead of a question, which then still waits.
            unused = {one.id: answers[one.id] for one in stopped.interrupts if one.id in answers}
            if unused:
                self._saver.answer(graph, seen, unused, by=by, **options)
            else:
                self._saver.resume(graph, stopped, **options)
            refusals.check_none_was_stopped()
