"""LangGraph's saver contract, over any backend."""

from __future__ import annotations

import builtins
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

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

from langgraph_nappai.checkpoint import (
    copying,
    ids,
    listing,
    reading,
    retention,
    runs,
    transcript_channel,
    updating,
    writing,
)
from langgraph_nappai.checkpoint.hooks import TranscriptHooks
from langgraph_nappai.checkpoint.log import index
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.metadata import MetadataRules, gather
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps, paged_twins, retrying, together, twins
from langgraph_nappai.format.codec import refusal
from langgraph_nappai.format.records import ROOT, Record

logger = logging.getLogger(__name__)

_STRATEGIES = ("keep_latest", "delete", "delete_all")  # LangGraph's server passes the last


def _locate(config: RunnableConfig) -> tuple[str, str, str | None]:
    configurable = config["configurable"]
    id = configurable.get("checkpoint_id")
    return (
        inputs.identifier(configurable.get("thread_id"), "thread_id"),
        configurable.get("checkpoint_ns") or ROOT,
        str(id) if id else None,
    )


class Saver(BaseCheckpointSaver[Any]):
    # In strict mode LangGraph makes shallow copies with a serde of their own. So nothing that
    # changes is kept on the saver itself, and each call takes its codec from `self.serde`.

    def __init__(
        self,
        threads: Threads,
        hooks: TranscriptHooks,
        serde: SerializerProtocol | None,
        secret_names: Iterable[str],
    ) -> None:
        super().__init__(serde=serde)
        self._threads = threads
        self._hooks = hooks
        self._metadata = MetadataRules(secret_names)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a graph keeps the same threads

    def get_next_version(self, current: Any, channel: None) -> Any:
        return ids.next_version(current)

    def _get_tuple(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        """The checkpoint that `config` names, or the latest of its namespace."""
        thread_id, ns, id = _locate(config)
        threads, hold, just_read = self._threads, self._threads.locks.holds.get(thread_id), None
        runtime = runs.starting(config["configurable"]) if ns == ROOT else None
        if hold and runtime:
            just_read, hold.just_read = hold.just_read, None

        def attempt() -> Steps[CheckpointTuple | None]:
            log, entry = yield from threads.read(thread_id, ns, id, just_read=just_read)
            log.check_not_reserved()
            ids.stay_after(log.header.deleted_up_to, log.head and log.head.id, entry and entry.id)
            if ns == ROOT and id is None:
                codec = log.codec(self.serde)
                log, entry = yield from self._hooks.refresh(codec, log, entry, bool(runtime))
            if runtime:
                threads.runs.begin(runtime, log, hold)
            run = threads.runs.find(config["configurable"], thread_id) if hold else None
            if run and run.hold:
                run.hold.note_read(log, ns, entry)
            if runtime and entry is None:
                # Said now, before a node runs; the put that would say it is in the background.
                if id is not None:
                    raise writing.missing(thread_id, id)
                threads.check_room(thread_id)
            if entry is None:
                return None
            found = yield from reading.as_tuple(log.codec(self.serde), log, ns, entry)
            if runtime and not log.chunks.stored:  # a task may write before the run's first put
                yield from writing.build_on(log.codec(self.serde), log, ns, entry.id)
            return found

        return retrying(attempt)

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Steps[RunnableConfig]:
        """Store a checkpoint as a child of the one that `config` names."""
        thread_id, ns, parent_id = _locate(config)
        threads, is_root = self._threads, ns == ROOT
        run, hold = threads.writer(config["configurable"], thread_id)
        offered = run.offered if run and is_root else None
        if offered is None:
            offered = self._metadata.offered(config)
            if run and is_root:
                run.offered = offered
        stored, passed = gather(offered, metadata)
        keep_last = threads.keep_last if is_root else None
        put = writing.PutRequest(
            ns, parent_id, checkpoint, stored, passed, new_versions, keep_last, run, hold
        )

        def attempt() -> Steps[tuple[ThreadLog, Record]]:
            log = yield from threads.open_for_writing(thread_id)
            try:
                if is_root:
                    record = yield from self._hooks.store(log.codec(self.serde), log, put)
                else:
                    record, _ = yield from writing.store_checkpoint(log.codec(self.serde), log, put)
            finally:
                threads.written(log)
            return log, record

        try:
            log, record = yield from retrying(attempt)
        except TypeError as error:
            raise refusal(self.serde, checkpoint["channel_values"].items(), error) from None
        if keep_last:
            with suppress(OutdatedError):  # it was deleted or has expired, which leaves nothing
                yield from retention.collect(log, record, self._hooks.needed_from(log))
        return reading.config_of(thread_id, ns, record.id)

    def _put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Steps[None]:
        """Store what a task wrote after the checkpoint that `config` names."""
        thread_id, ns, id = _locate(config)
        if id is None:
            raise ValueError("put_writes needs a checkpoint_id in its config")
        writer = self._threads.writer(config["configurable"], thread_id)
        request = writing.WritesRequest(ns, id, writes, str(task_id), task_path, *writer)

        def attempt() -> Steps[None]:
            log = yield from self._threads.open_for_writing(thread_id)
            codec = log.codec(self.serde)
            storing = writing.store_writes(codec, log, request)
            try:
                yield from storing if ns else self._hooks.store_writes(codec, log, request, storing)
            finally:
                self._threads.written(log)

        try:
            if writes:
                yield from retrying(attempt)
        except TypeError as error:
            raise refusal(self.serde, writes, error) from None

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
            if config is None:
                some = yield from listing.in_all_threads(self.serde, self._threads, query)
            else:
                thread_id, _, id = _locate(config)
                where = (thread_id, config["configurable"].get("checkpoint_ns"), id)
                some, _ = yield from listing.in_thread(self.serde, self._threads, *where, query)
            found.extend(some)
            return []

        yield select()
        yield from (self._listed(*one) for one in found)

    def _listed(
        self, log: ThreadLog, ns: str, entry: Entry
    ) -> Steps[builtins.list[CheckpointTuple]]:
        ids.stay_after(entry.id)
        found: CheckpointTuple | None
        try:
            found = yield from reading.as_tuple(log.codec(self.serde), log, ns, entry)
        except OutdatedError:  # pruned since it was selected, or else really broken
            found = yield from self._get_tuple(reading.config_of(log.thread_id, ns, entry.id))
        return [found] if found else []

    def _get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Steps[Mapping[str, DeltaChannelHistory]]:
        """For each channel, the seed and the writes from which LangGraph rebuilds its value."""
        thread_id, ns, id = _locate(config)

        def attempt() -> Steps[Mapping[str, DeltaChannelHistory]]:
            if id is None:
                log, entry = yield from self._threads.read(thread_id, ns)
            else:
                log = yield from self._threads.open(thread_id)
                entry = yield from log.recall(ns, id)
                if channels and not (entry and entry.record):
                    raise writing.missing(thread_id, id)
            codec, target = log.codec(self.serde), entry and entry.record
            return (yield from reading.delta_history(codec, log, ns, target, channels))

        return retrying(attempt)

    def _get_transcript(self, *, config: RunnableConfig, ref: Any) -> Steps[Any]:
        """The entries of a `TranscriptChannel`, as far as `ref` points."""
        thread_id, ns, id = _locate(config)

        def attempt() -> Steps[Any]:
            log = yield from self._threads.open(thread_id)
            return (yield from transcript_channel.read(log.codec(self.serde), log, ns, id, ref))

        return retrying(attempt)

    def _delete_thread(self, thread_id: inputs.Id) -> Steps[None]:
        """Erase a thread's checkpoints, its named states and its transcript."""
        name = inputs.identifier(thread_id, "thread_id")

        def erase() -> Steps[None]:
            log, _ = yield from self._threads.read(name, use=False)
            ids.stay_after(log.header.deleted_up_to, log.head and log.head.id)
            yield from self._threads.erase(log, with_states=True, deleted_up_to=ids.new_id())

        # A newer format must stop this untouched.
        listing = (yield from self._threads.read(name, use=False))[0].header.listing
        if listing and listing.kept_for is not None and not self._hooks.has_memory:
            logger.warning(
                "thread %r has messages in a chat memory, and they stay: to erase them, "
                "call delete_thread with this id on a checkpointer that has history=",
                name,
            )
        yield from self._hooks.delete(name, lambda: retrying(erase))

    def _prune(
        self, thread_ids: Sequence[inputs.Id], *, strategy: str = "keep_latest"
    ) -> Steps[None]:
        """Remove all but the latest checkpoints of these threads or, with "delete", all."""
        chosen = strategy.strip().lower()
        if chosen not in _STRATEGIES:
            raise ValueError(f'strategy must be "keep_latest" or "delete", not {strategy!r}')

        def attempt(thread_id: str) -> Steps[None]:
            log = yield from self._in_step(thread_id)
            spare_from = self._hooks.needed_from(log)
            if chosen == "keep_latest" or spare_from is not None:
                yield from retention.keep_latest(log, spare_from)
            elif log.header.format:
                yield from self._threads.erase(log, with_states=False)

        names = dict.fromkeys(inputs.identifiers(thread_ids, "thread_ids"))
        yield from together(retrying(partial(attempt, name)) for name in names)

    def _delete_for_runs(self, run_ids: Sequence[inputs.Id]) -> Steps[None]:
        """Remove the checkpoints whose metadata has one of these values as `run_id`."""
        wanted = set(inputs.identifiers(run_ids, "run_ids"))

        def attempt(thread_id: str) -> Steps[None]:
            log = yield from self._in_step(thread_id)
            yield from retention.remove_runs(log, wanted)
            log = yield from self._in_step(thread_id)
            left = [] if log.head else (yield from log.scan(ROOT, limit=1))
            if log.header.format and not (log.head or left or log.header.namespaces):
                yield from self._threads.erase(log, with_states=False)
            self._threads.written(log)
            yield from updating.relist(self.serde, self._threads, thread_id)

        backend = self._threads.backend
        found = yield from together(backend.read_index(index.run_name(id)) for id in wanted)
        names = {entry.thread_id for entries in found for entry in entries}
        yield from together(retrying(partial(attempt, name)) for name in names)

    def _copy_thread(self, source_thread_id: inputs.Id, target_thread_id: inputs.Id) -> Steps[None]:
        """Copy a thread's checkpoints and writes to a thread that has none."""
        source = inputs.identifier(source_thread_id, "source_thread_id")
        target = inputs.identifier(target_thread_id, "target_thread_id")
        copied = yield from copying.copy_thread(self._threads, source, target, self.serde)
        if copied:
            log = yield from self._in_step(target)
            yield from updating.settle(self.serde, self._threads, log)

    def _in_step(self, thread_id: str) -> Steps[ThreadLog]:
        """The thread as it is now, with its transcript brought into step if that can be done."""
        log, _ = yield from self._threads.read(thread_id, use=False)
        yield from self._hooks.catch_up(log.codec(self.serde), log)
        return log

    get_tuple, aget_tuple = twins(_get_tuple)
    put, aput = twins(_put)
    put_writes, aput_writes = twins(_put_writes)
    list, alist = paged_twins(_list)
    get_delta_channel_history, aget_delta_channel_history = twins(_get_delta_channel_history)
    get_transcript, aget_transcript = twins(_get_transcript)
    delete_thread, adelete_thread = twins(_delete_thread)
    prune, aprune = twins(_prune)
    delete_for_runs, adelete_for_runs = twins(_delete_for_runs)
    copy_thread, acopy_thread = twins(_copy_thread)
