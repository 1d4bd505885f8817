"""The checkpointer's calls that make an unfinished thread go on, or end its turn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic import ValidationError

from langgraph_nappai.checkpoint import inbox, reading, resuming
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.metadata import OWNER_KEY, metadata_of, passed_in
from langgraph_nappai.checkpoint.progress import Progress, current_header, progress_of
from langgraph_nappai.checkpoint.run import EXPECTATION_KEY, Expectation
from langgraph_nappai.checkpoint.status import STATUSES, ThreadInfo
from langgraph_nappai.checkpoint.turns import Turn
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.errors import ResumeError, StorageError, ThreadBusyError, reason_of
from langgraph_nappai.core.steps import Steps, Wait, retrying, together, twins
from langgraph_nappai.format.records import ROOT
from langgraph_nappai.operating import abandoning, agents
from langgraph_nappai.operating import answers as answering
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.operating.inspecting import InspectableSaver
from langgraph_nappai.operating.refusals import Refusals

_ANSWERER = "answered_by"
_LONGEST_NAME = 200  # characters


@dataclass(frozen=True, slots=True)
class TakeOverReport:
    """What `take_over` did.

    Attributes:
        resumed: The ids of the threads that it ran to their end, or to their next pause.
        failed: The reason, by id, for each that raised.
    """

    resumed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


class MovedOnError(ResumeError):
    """The thread is not as its caller saw it."""


class DrivingSaver(InspectableSaver):
    def _answer(
        self,
        graph: Graph,
        thread_id: inputs.Id | ThreadInfo,
        answers: Mapping[str, Any],
        *,
        by: inputs.Id | None = None,
        **invoke_options: Any,
    ) -> Steps[Any]:
        """Answer questions by their ids, and return what `invoke` returns.

        Unless each of them still waits, this raises `ResumeError`, so a retry is harmless. An
        answer that fits neither the interrupt's `response_schema` nor LangChain's shape of
        approval raises `ValueError`. In both cases nothing has run or changed.

        Args:
            thread_id: An id, or the `ThreadInfo` that showed the questions. In older LangGraph,
                all of a node's questions have one id, so its later ones need the `ThreadInfo`.
            by: Who answers. The step keeps it, and so does the metadata, as `answered_by`.
            **invoke_options: For `invoke`, such as `context`. `durability` is "sync" by default.
        """
        name, seen = _named(thread_id)
        if not (isinstance(answers, Mapping) and answers):
            raise ValueError("answers must be a dict from an interrupt's id to its answer")
        by_id = {
            inputs.identifier(id, "an interrupt's id").strip().lower(): one
            for id, one in answers.items()
        }
        person = _person(by)

        def find_askers() -> Steps[dict[str, agents.Asker]]:
            thread = yield from self.threads.turns.read(name)
            return (yield from agents.askers(thread.codec(self.serde), thread, graph, by_id))

        graph, refusals = self._bound(graph), Refusals(name)
        askers = yield from retrying(find_askers)  # an id keeps its asker, so this stays true

        def check(thread: Thread, progress: Progress) -> None:
            if thread.latest is None:
                raise _gone(name)
            for id, answer in by_id.items():
                question, asker = _waiting(progress, id, name, seen), askers.get(id)
                schemas = agents.tool_schemas(asker.graph if asker else graph, question)
                answering.check(question, answer, schemas)
                refusals.add(question, answer)
                if cause := agents.objection(asker, question, answering.decided(question, answer)):
                    raise ResumeError(f"thread {name!r} cannot take this answer: {cause}")

        expectation = Expectation(name, check, self.threads.turns.busy_timeout, person)
        watched, options = refusals.watching(graph, invoke_options)
        result = yield from self._invoke(watched, Command(resume=by_id), expectation, options)
        refusals.check_none_was_stopped()
        return result

    def _resume(self, graph: Graph, thread: ThreadInfo, **invoke_options: Any) -> Steps[Any]:
        """Retry a failed run, or go on from a breakpoint, and return what `invoke` returns.

        It raises `ResumeError` if the thread has moved on since `thread` was read, and
        `ThreadBusyError` at once if a run has it.
        """
        if not isinstance(thread, ThreadInfo):
            raise TypeError("thread must be a ThreadInfo, from get_thread or list_threads")
        expectation = Expectation(thread.thread_id, lambda now, _: _check_is_as(thread, now), 0)
        return self._invoke(graph, None, expectation, invoke_options)

    def _take_over(
        self, graph: Graph, *, filter: Mapping[str, Any] | None = None, **invoke_options: Any
    ) -> Steps[TakeOverReport]:
        """Finish the `pending` runs whose worker is gone, oldest first.

        Each runs once, however many workers call this. One that fails does not stop the rest.

        Args:
            filter: Only threads with these metadata values, where several graphs share storage.
        """
        graph, report = self._bound(graph), TakeOverReport()
        query = inbox.ThreadQuery("pending", inputs.metadata_filter(filter), locked=False)
        search = inbox.Search(self.serde, self.threads.turns, query)
        for seen in reversed((yield from search.run(despite_unreadable=True))):
            try:
                yield from self._resume(graph, seen, **invoke_options)
                report.resumed.append(seen.thread_id)
            except (MovedOnError, ThreadBusyError):
                continue  # another worker was quicker
            except Exception as error:
                report.failed[seen.thread_id] = reason_of(error)
        report.failed.update(search.unreadable)
        return report

    def _abandon(
        self, graph: Graph, thread_id: inputs.Id | ThreadInfo, *, by: inputs.Id | None = None
    ) -> Steps[bool]:
        """End an unfinished turn without running anything, and say whether there was one.

        What its finished tasks wrote stays, and each open tool call gets a result that says so.
        Given a `ThreadInfo`, this raises `ResumeError` if the thread has moved on since.

        Args:
            by: Who abandons it. The step keeps it, as `abandoned_by`.
        """
        name, seen = _named(thread_id)
        threads, graph, person = self.threads, self._bound(graph), _person(by)

        def end(turn: Turn) -> Steps[bool]:
            thread = turn.hold.thread
            codec = thread.codec(self.serde)
            if turn.is_inside_run:
                raise ThreadBusyError(f"thread {name!r} cannot be abandoned from inside its run")
            if seen:
                _check_is_as(seen, thread)
            if thread.latest is None:
                raise _gone(name)
            if (yield from current_header(codec, thread)).status == "finished":
                return False
            yield from threads.upgrade(codec, turn.hold)
            yield from abandoning.end_turn(codec, turn.hold, graph, threads.messages_key, person)
            yield from threads.settle(codec, turn)
            return True

        return threads.turns.during(name, "write", end, threads.turns.busy_timeout)

    def _check_graph(
        self, graph: Graph, *, filter: Mapping[str, Any] | None = None
    ) -> Steps[dict[str, str]]:
        """The reason, by id, for each unfinished thread that this graph cannot continue.

        That is a node which the graph lacks, a state that it cannot load, or an approval that it
        would ask for otherwise, or not at all. Nothing is written.

        Args:
            filter: As for `take_over`.
        """
        graph, reasons = self._bound(graph), dict[str, str]()
        for status in (one for one in STATUSES if one != "finished"):
            query = inbox.ThreadQuery(status, inputs.metadata_filter(filter))
            search = inbox.Search(self.serde, self.threads.turns, query)
            names = [one.thread_id for one in (yield from search.run(despite_unreadable=True))]
            found = yield from together(self._obstacle(graph, name) for name in names)
            reasons |= search.unreadable | {
                n: why for n, why in zip(names, found, strict=True) if why
            }
        return reasons

    def _obstacle(self, graph: Graph, thread_id: str) -> Steps[str | None]:
        def attempt() -> Steps[None]:
            thread = yield from self.threads.turns.read(thread_id, use=False)
            if thread.latest:
                codec = thread.codec(self.serde)
                yield from resuming.check_nodes(codec, thread, ROOT, thread.latest, graph.nodes)
                waiting = (yield from progress_of(codec, thread)).waiting
                askers = yield from agents.askers(codec, thread, graph, waiting)
                for id, asker in askers.items():
                    if cause := agents.objection(asker, waiting[id].interrupt):
                        raise ResumeError(cause)
                # This builds each due node's input. With an id, it takes in no transcript.
                config = reading.config_of(thread_id, ROOT, thread.latest.id)
                yield Wait(
                    lambda: graph.get_state(config, subgraphs=True),
                    lambda: graph.aget_state(config, subgraphs=True),
                )

        try:
            yield from retrying(attempt)
        except ValidationError as error:  # whose own text quotes the state
            faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            return f"its state does not validate as {error.title}: {'; '.join(faults)}"
        except Exception as error:
            if type(error) is StorageError:
                raise
            return reason_of(error)
        return None

    def _bound(self, graph: Graph) -> Graph:
        """The graph, with this checkpointer."""
        if not isinstance(graph, Pregel):
            raise TypeError(f"graph must be a compiled graph, not a {type(graph).__name__}")
        is_bound = getattr(graph.checkpointer, "threads", None) is self.threads
        return graph if is_bound else graph.copy({"checkpointer": self})

    def _invoke(
        self, graph: Graph, given: Any, expectation: Expectation, options: dict[str, Any]
    ) -> Steps[Any]:
        graph, options = self._bound(graph), {"durability": "sync", **options}
        earlier, metadata = yield from retrying(lambda: self._passed_to(expectation.thread_id))
        config = dict(options.pop("config", None) or {})
        config["configurable"] = {
            **earlier,
            **config.get("configurable", {}),
            "thread_id": expectation.thread_id,
            EXPECTATION_KEY: expectation,
        }
        config["configurable"].pop("checkpoint_id", None)
        if given is not None and (expectation.answered_by or _ANSWERER in metadata):
            config["metadata"] = {
                **config.get("metadata", {}),
                _ANSWERER: expectation.answered_by or "",
            }
        call: Any = (given, config)
        return (
            yield Wait(
                lambda: graph.invoke(*call, **options), lambda: graph.ainvoke(*call, **options)
            )
        )

    def _passed_to(self, thread_id: str) -> Steps[tuple[dict[str, Any], dict[str, Any]]]:
        """What is stored of the config of the run that stopped, and the thread's metadata."""
        thread = yield from self.threads.turns.read(thread_id)
        codec, passed = thread.codec(self.serde), {}
        metadata = yield from metadata_of(codec, thread)
        if record := thread.latest and thread.latest.record:
            yield from thread.load([record.metadata], codec.cipher)
            passed = passed_in({}, codec.unpack(record.metadata))
        passed = {name: one for name, one in passed.items() if name not in (_ANSWERER, "run_id")}
        return passed | {name: metadata[name] for name in {OWNER_KEY} & metadata.keys()}, metadata

    answer, aanswer = twins(_answer)
    resume, aresume = twins(_resume)
    take_over, atake_over = twins(_take_over)
    abandon, aabandon = twins(_abandon)
    check_graph, acheck_graph = twins(_check_graph)


def _gone(thread_id: str) -> ResumeError:
    return ResumeError(f"thread {thread_id!r} was deleted, has expired or never ran")


def _person(by: inputs.Id | None) -> str | None:
    name = None if inputs.is_blank(by) else inputs.identifier(by, "by").strip()
    if len(name or "") > _LONGEST_NAME:
        raise ValueError(f"by may have {_LONGEST_NAME} characters at most")
    return name


def _named(thread: inputs.Id | ThreadInfo) -> tuple[str, ThreadInfo | None]:
    if isinstance(thread, ThreadInfo):
        return thread.thread_id, thread
    return inputs.identifier(thread, "thread_id"), None


def _waiting(progress: Progress, id: str, thread_id: str, seen: ThreadInfo | None) -> Any:
    """The interrupt that an answer is meant for."""
    question = progress.waiting.get(id)
    if question and not (question.has_own_id or seen):
        raise ResumeError(
            f"question {id!r} was answered already, and its node asks again under the same id: "
            "to answer that, pass the ThreadInfo that showed it in place of the thread's id"
        )
    is_newer = question and seen and date_of(ticks_at(question.asked_at)) > seen.updated_at
    if question is None or (is_newer and not question.has_own_id):
        raise ResumeError(
            f"question {id!r} does not wait in thread {thread_id!r}: "
            "it was answered already, or the thread has moved on"
        )
    return question.interrupt


def _check_is_as(seen: ThreadInfo, thread: Thread) -> None:
    header = thread.header
    is_same = (date_of(ticks_at(header.stamp)), header.status) == (seen.updated_at, seen.status)
    if not (thread.latest and (is_same or header.is_legacy)):
        raise MovedOnError(f"thread {thread.id!r} has moved on since it was read")
