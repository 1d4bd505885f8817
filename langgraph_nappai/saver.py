"""LangGraph's saver contract, around the run: it begins, adds its steps, and ends."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_nappai.checkpoint import (
    listing,
    reading,
    resuming,
    retention,
    transcript_channel,
    writing,
)
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.metadata import STEP_KEYS, MetadataRules, merged, passed_in
from langgraph_nappai.checkpoint.progress import progress_of
from langgraph_nappai.checkpoint.run import Run
from langgraph_nappai.checkpoint.turns import Turn
from langgraph_nappai.core import inputs, private
from langgraph_nappai.core.clock import stay_after
from langgraph_nappai.core.errors import (
    NappaiError,
    OutdatedError,
    StorageError,
    ThreadBusyError,
    deleted,
)
from langgraph_nappai.core.steps import Steps, paged_twins, retrying, twins
from langgraph_nappai.format.records import ROOT, Entry, Place
from langgraph_nappai.format.serializer import DEFAULT, split_serde
from langgraph_nappai.mirror import rewind
from langgraph_nappai.mirror.rewind import Rewind, Rewinder
from langgraph_nappai.threads import Threads

T = TypeVar("T")


@dataclass(slots=True)
class _Reading:
    """What a caller saw who will write without holding the thread, such as `update_state`."""

    by: object
    thread_id: str
    stamp: int
    deleted_up_to: str | None


_last_reading: ContextVar[_Reading | None] = ContextVar("nappai_last_reading", default=None)
_UPDATE_STATE = object()


class Saver(BaseCheckpointSaver[Any]):
    # In strict mode LangGraph makes shallow copies with a serde of their own. So nothing that
    # changes is kept on the saver itself, and each call takes its codec from `self.serde`.

    def __init__(
        self, threads: Threads, serde: SerializerProtocol | None, rules: MetadataRules
    ) -> None:
        # Spelt out, as strict mode's copy would pass for a serializer of the caller's choice.
        inner, cipher = split_serde(serde or DEFAULT)
        super().__init__(serde=EncryptedSerializer(cipher, inner) if cipher else inner)
        self.has_own_serde = serde is not None
        self.threads = threads
        self.metadata_rules = rules

    def _get_tuple(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        """The checkpoint that `config` names, or the latest of its namespace."""
        thread_id, ns, id = _locate(config)
        run = Run.of(config["configurable"], self.threads.turns, thread_id)
        loop = private.starting_loop() if private.control_of(config["configurable"]) else None
        updating = None if loop else private.updating_saver()
        if loop and ns == ROOT and not (run and run.is_open and run.loop is loop):
            read = self._begin(Run(self.threads.turns, thread_id, loop), config, id)
        elif run and run.is_open:
            read = self._open(run.hold.thread, ns, id, run, loop if ns else None)
        else:
            read = self._look(thread_id, ns, id, _lone_writer(config, ns, updating))
        caller = loop.checkpointer if loop else updating
        return read if isinstance(caller, Saver | None) else reading.with_versions_of(caller, read)

    def _begin(
        self, run: Run, config: RunnableConfig, id: str | None
    ) -> Steps[CheckpointTuple | None]:
        """A run's first read, which comes before any node. From here on, `_end` is sure to come."""
        threads, mirror = self.threads, self.threads.mirror
        run.attach(partial(self._end, run))
        expected = run.expectation
        yield from threads.turns.take(
            run, expected.timeout if expected else threads.turns.busy_timeout
        )
        thread = run.hold.thread
        codec = thread.codec(self.serde)
        yield from self.threads.backend.check_is_whole(thread)
        run.note_thread()
        if expected:
            expected.check(thread, (yield from progress_of(codec, thread)))
        if run.is_resume and not _rewind_named(id):
            yield from resuming.check(codec, run, id)
        if not id and not run.is_inside_run:
            yield from threads.absorb(codec, run.hold)
        found = yield from self._open(thread, ROOT, id, run, run.loop)
        if found is None and id:
            raise writing.missing(thread.id, id)
        offered = self.metadata_rules.offered(config)
        run.metadata = merged(offered, {})
        yield from threads.note_begin(codec, run, passed_in(offered, {}))
        if found and mirror and not run.is_resume:
            answered = yield from mirror.answer_left_calls(codec, run.hold, found, run.loop.input)
            found = (yield from self._open(thread, ROOT, answered)) if answered else found
        return found

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Steps[RunnableConfig]:
        """Store a checkpoint as a child of the one that `config` names."""
        thread_id, ns, named = _locate(config)

        def add(turn: Turn) -> Steps[None]:
            run = turn if isinstance(turn, Run) else None
            if run and ns == ROOT and STEP_KEYS.issuperset(metadata):
                stored, passed = {**metadata, **run.metadata, **metadata}, {}
            else:
                offered = self.metadata_rules.offered(config)
                stored, passed = merged(offered, metadata), passed_in(offered, metadata)
            parent_id = named
            if rewound := _rewind_named(named):
                parent_id = yield from self._store_rewind(turn, rewound)
            if run is None:
                base = (ns, parent_id) if parent_id else writing.caller_of(ns, stored)
                yield from self._prepare_alone(turn, base, is_stored=bool(parent_id))
            put = writing.PutRequest(ns, parent_id, checkpoint, stored, new_versions, bool(run))
            yield from self.threads.add_checkpoint(self.serde, turn, put, passed)
            if run and run.is_sync:
                yield from run.commit()

        yield from self._in_turn(config, thread_id, ns, add)
        return reading.config_of(thread_id, ns, checkpoint["id"])

    def _put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Steps[None]:
        """Store what a task wrote after the checkpoint that `config` names."""
        thread_id, ns, named = _locate(config)
        if named is None:
            raise ValueError("put_writes needs a checkpoint_id in its config")

        def add(turn: Turn) -> Steps[None]:
            rewound = _rewind_named(named)
            place = ns, (yield from self._store_rewind(turn, rewound)) if rewound else named
            if not isinstance(turn, Run):
                yield from self._prepare_alone(turn, place, is_stored=False)
            codec = turn.hold.thread.codec(self.serde)
            resumed = turn.resumed(place[1], writes) if isinstance(turn, Run) else None
            added = writing.add_writes(
                codec, turn.hold, place, writes, str(task_id), task_path, resumed
            )
            # Other writes go with the put that follows them. A question may be answered at once.
            if added.stopped == "interrupted" and isinstance(turn, Run):
                yield from turn.commit()

        if writes:
            yield from self._in_turn(config, thread_id, ns, add)

    def _end(self, run: Run, error: BaseException | None) -> Steps[None]:
        """A failure here reaches the caller, unless the run has raised already."""
        if not run.is_open or run.pid != os.getpid():
            return
        run.is_long = False
        with suppress(*(() if error is None else (NappaiError,))):
            yield from self.threads.turns.finish(run, self.threads.note_end(self.serde, run, error))

    def _in_turn(
        self, config: RunnableConfig, thread_id: str, ns: str, add: Callable[[Turn], Steps[None]]
    ) -> Steps[None]:
        """A write goes into its run. Any other takes the thread, and is like a run of its own."""
        run = Run.of(config["configurable"], self.threads.turns, thread_id)
        if run and run.is_open:
            return add(run)
        writer, seen = _lone_writer(config, ROOT, private.updating_saver()), _last_reading.get()
        if run and ns == ROOT and writer is not _UPDATE_STATE:
            run.hold.check()
            raise StorageError(f"this run of thread {thread_id!r} has ended")
        if seen and (seen.by is not writer or seen.thread_id != thread_id):
            seen = None

        def alone(turn: Turn) -> Steps[None]:
            thread = turn.hold.thread
            if seen and seen.stamp != thread.header.stamp and not turn.is_inside_run:
                raise _stale(thread, seen)
            yield from add(turn)
            yield from self.threads.settle(thread.codec(self.serde), turn)
            if seen:
                seen.stamp = thread.header.stamp

        turns = self.threads.turns
        return turns.during(thread_id, "write", alone, turns.write_timeout, gives_way=True)

    def _prepare_alone(self, turn: Turn, base: Place | None, is_stored: bool) -> Steps[None]:
        thread = turn.hold.thread
        yield from self.threads.backend.check_is_whole(thread)
        yield from writing.refuse_if_deleted(thread, base, is_stored)
        yield from self.threads.upgrade(thread.codec(self.serde), turn.hold)

    def _look(
        self, thread_id: str, ns: str, id: str | None, writer: object = None
    ) -> Steps[CheckpointTuple | None]:
        """A read outside any run."""

        def attempt() -> Steps[CheckpointTuple | None]:
            is_latest = ns == ROOT and id is None
            if writer:
                yield from self.threads.turns.await_closing(thread_id)
            thread = yield from self.threads.read(self.serde, thread_id, absorbing=is_latest)
            if writer:
                _last_reading.set(
                    _Reading(writer, thread_id, thread.header.stamp, thread.deleted_up_to)
                )
            return (yield from self._open(thread, ns, id))

        return retrying(attempt)

    def _open(
        self,
        thread: Thread,
        ns: str,
        id: str | None,
        run: Run | None = None,
        loop: private.Loop | None = None,
    ) -> Steps[CheckpointTuple | None]:
        """With a `loop`, the checkpoint is one that a graph or subgraph will go on from."""
        codec, latest = thread.codec(self.serde), thread.latest
        stay_after(thread.id, thread.deleted_up_to, latest and latest.id)
        if named := _rewind_named(id):
            return (yield from self._rewinder(thread).read(named))
        entry = yield from thread.find(ns, id)
        if entry is None and id and not run:
            entry = yield from retention.kept_for_replay(thread, ns, id)
        if entry is None or entry.record is None:
            return None
        if ns:
            stay_after(thread.id, entry.id)
        is_resumed = bool(run and loop and run.is_resume)
        found = yield from reading.as_tuple(
            codec, thread, ns, entry, retrying=is_resumed and not id
        )
        if loop:  # a task may write before the first put
            yield from thread.share(entry.record.values(), codec.cipher)
        return resuming.prepare(loop, run, found) if run and loop and is_resumed else found

    def _store_rewind(self, turn: Turn, named: Rewind) -> Steps[str]:
        """A rewind is stored when something is first written on top of it."""
        thread = turn.hold.thread
        if not named.own_id:  # it has not been read, so the write cannot be based on it
            raise writing.missing(thread.id, str(named))
        stored = yield from thread.entry(ROOT, named.own_id)
        if not (stored and stored.record):
            yield from self.threads.upgrade(thread.codec(self.serde), turn.hold)
            put = yield from self._rewinder(thread).request(named)
            yield from self.threads.add_checkpoint(self.serde, turn, put, {})
        return named.own_id

    def _list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[Steps[builtins.list[CheckpointTuple]]]:
        """Checkpoints, newest first: of a namespace, of a thread, or with None of all threads."""
        found: list[listing.Found] = []
        most = None if limit is None else max(0, int(inputs.number(limit, "limit")))
        # LangGraph's server passes `before` without the "configurable" around it.
        bound: Mapping[str, Any] = (before or {}).get("configurable", before or {})
        query = listing.Query(str(bound.get("checkpoint_id") or "") or None, filter or {}, most)

        def select() -> Steps[list[CheckpointTuple]]:
            turns = self.threads.turns
            if config is None:
                some = yield from listing.in_all_threads(self.serde, turns, query)
            else:
                thread_id, _, id = _locate(config)
                where = (thread_id, config["configurable"].get("checkpoint_ns"), id)
                some, _ = yield from listing.in_thread(self.serde, turns, *where, query)
            found.extend(some)
            return []

        yield select()
        yield from (self._listed(*one) for one in found)

    def _listed(
        self, thread: Thread, ns: str, entry: Entry
    ) -> Steps[builtins.list[CheckpointTuple]]:
        stay_after(thread.id, entry.id)
        found: CheckpointTuple | None
        try:
            found = yield from reading.as_tuple(thread.codec(self.serde), thread, ns, entry)
        except OutdatedError:  # pruned since it was selected, or else really broken
            found = yield from self._look(thread.id, ns, entry.id)
        return [found] if found else []

    def _get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Steps[Mapping[str, DeltaChannelHistory]]:
        """For each channel, the seed and the writes from which LangGraph rebuilds its value."""
        _, ns, id = _locate(config)

        def read(thread: Thread) -> Steps[Mapping[str, DeltaChannelHistory]]:
            if named := _rewind_named(id):
                return (yield from self._rewinder(thread).delta_history(named, channels))
            entry = yield from thread.entry(ns, id) if id else thread.find(ns, None)
            target = entry and entry.record
            if id and channels and not target:
                raise writing.missing(thread.id, id)
            codec = thread.codec(self.serde)
            return (yield from reading.delta_history(codec, thread, ns, target, channels))

        return self._read_more(config, read)

    def _get_transcript(self, *, config: RunnableConfig, ref: Any) -> Steps[Any]:
        """The entries of a `TranscriptChannel`, as far as `ref` points."""
        _, ns, named_id = _locate(config)

        def read(thread: Thread) -> Steps[Any]:
            id, codec = named_id, thread.codec(self.serde)
            if named := _rewind_named(id):
                source, base = yield from self._rewinder(thread).base_of(named)
                id = (base or source).id
            return (yield from transcript_channel.read(codec, thread, ns, id, ref))

        return self._read_more(config, read)

    def _config_before(
        self, thread_id: inputs.Id, message_id: inputs.Id
    ) -> Steps[RunnableConfig | None]:
        """A config from which the graph goes on as if this message had never come.

        Invoke the graph with it and a new message to "edit and regenerate". It is None if the
        thread's current branch has no such message. The thread changes only when it is used.
        """
        name = inputs.identifier(thread_id, "thread_id")
        wanted = inputs.message_id(message_id, "message_id")

        def attempt() -> Steps[RunnableConfig | None]:
            thread = yield from self.threads.read(self.serde, name, absorbing=True)
            head = thread.latest
            return (yield from self._rewinder(thread).config_before(head, wanted)) if head else None

        return retrying(attempt)

    def _read_more(self, config: RunnableConfig, read: Callable[[Thread], Steps[T]]) -> Steps[T]:
        """LangGraph asks for this right after a checkpoint, so what was read for that will do."""
        thread_id, ns, id = _locate(config)
        turns = self.threads.turns
        run = Run.of(config["configurable"], turns, thread_id)
        if run and run.is_open:
            return (yield from read(run.hold.thread))
        known = turns.backend.recall(thread_id)
        if known and known.latest and (ns, id) == (ROOT, known.latest.id):
            with suppress(OutdatedError):
                return (yield from read(known))

        def attempt() -> Steps[T]:
            return (yield from read((yield from turns.read(thread_id))))

        return (yield from retrying(attempt))

    def _rewinder(self, thread: Thread) -> Rewinder:
        return Rewinder(thread.codec(self.serde), thread, self.threads.messages_key)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return writing.next_version(current)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a graph keeps the same threads

    get_tuple, aget_tuple = twins(_get_tuple)
    put, aput = twins(_put)
    put_writes, aput_writes = twins(_put_writes)
    list, alist = paged_twins(_list)
    get_delta_channel_history, aget_delta_channel_history = twins(_get_delta_channel_history)
    get_transcript, aget_transcript = twins(_get_transcript)
    config_before, aconfig_before = twins(_config_before)


def _locate(config: RunnableConfig) -> tuple[str, str, str | None]:
    configurable = config["configurable"]
    thread_id, id = configurable.get("thread_id"), configurable.get("checkpoint_id")
    return (
        thread_id if type(thread_id) is str else inputs.identifier(thread_id, "thread_id"),
        configurable.get("checkpoint_ns") or ROOT,
        str(id) if id else None,
    )


def _lone_writer(config: RunnableConfig, ns: str, updating: object) -> object:
    """Who makes a call outside a known run: `update_state`, or a run whose loop is hidden."""
    if updating:
        return _UPDATE_STATE
    return private.control_of(config["configurable"]) if ns == ROOT else None


def _stale(thread: Thread, seen: _Reading) -> NappaiError:
    if thread.deleted_up_to not in (None, seen.deleted_up_to):
        return deleted(thread.id)
    return ThreadBusyError(f"thread {thread.id!r} has changed since it was read")


def _rewind_named(id: str | None) -> Rewind | None:
    return Rewind.parse(id) if id and id.startswith(rewind.PREFIX) else None
