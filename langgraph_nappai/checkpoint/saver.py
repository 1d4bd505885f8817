"""LangGraph's saver contract, over any storage."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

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

from langgraph_nappai import inputs
from langgraph_nappai.checkpoint import ids, listing, reading, retention, transcripts, writing
from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.metadata import MetadataRules, gather
from langgraph_nappai.checkpoint.records import ROOT, Entry
from langgraph_nappai.checkpoint.runs import Runs
from langgraph_nappai.checkpoint.storage import OutdatedError, Storage, ThreadLog, retrying
from langgraph_nappai.steps import Steps, paged_twins, together, twins
from langgraph_nappai.turnstile import Turnstile

if TYPE_CHECKING:
    from langgraph_nappai.history.mirror import Mirror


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
    # changes is kept on the saver itself, and the codec follows `serde`.

    def __init__(
        self,
        storage: Storage,
        *,
        serde: SerializerProtocol | None,
        mirror: Mirror | None,
        keep_last: inputs.Count | None,
        secret_names: Iterable[str],
    ) -> None:
        super().__init__(serde=serde)
        self._storage = storage
        self._keep_last = inputs.optional_count(keep_last, "keep_last", 1)
        self._metadata = MetadataRules(secret_names)
        self._runs = Runs()
        self._locks = Turnstile()
        self._mirror = mirror
        self._last_codec = Codec(self.serde)

    @property
    def _codec(self) -> Codec:
        if self._last_codec.serde is not self.serde:
            self._last_codec = Codec(self.serde)
        return self._last_codec

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a graph keeps the same threads

    def get_next_version(self, current: Any, channel: None) -> Any:
        return ids.next_version(current)

    def _get_tuple(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        """The checkpoint that `config` names, or the latest of its namespace."""
        thread_id, ns, id = _locate(config)

        def attempt() -> Steps[CheckpointTuple | None]:
            log, entry = yield from self._storage.read(thread_id, ns, id)
            ids.stay_after(log.deleted_up_to, log.head and log.head.id, entry and entry.id)
            if self._mirror and ns == ROOT and id is None:
                log, entry = yield from self._mirror.refresh(self._codec, log, entry)
            if ns == ROOT and self._runs.begin(config["configurable"], log) and entry is None:
                # Said now, before a node runs; the put that would say it is in the background.
                if id is not None:
                    raise writing.missing(thread_id, id)
                log.check_room()
            return entry and (yield from reading.as_tuple(self._codec, log, ns, entry))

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
        run = self._runs.find(config["configurable"], thread_id)
        offered = run.offered if run and ns == ROOT else None
        if offered is None:
            offered = self._metadata.offered(config)
            if run and ns == ROOT:
                run.offered = offered
        stored, passed = gather(offered, metadata)
        hold = self._runs.hold(run, thread_id)
        put = writing.Put(ns, parent_id, checkpoint, stored, passed, new_versions, run, hold)

        def attempt() -> Steps[ThreadLog]:
            log = yield from self._storage.open(thread_id)
            if self._mirror and ns == ROOT:
                yield from self._mirror.store(self._codec, log, put)
            else:
                yield from writing.store_checkpoint(self._codec, log, put)
            return log

        try:
            log = yield from retrying(attempt)
        except TypeError as error:
            raise self._codec.refusal(checkpoint["channel_values"].items(), error) from None
        if self._keep_last and ns == ROOT:
            try:  # noqa: SIM105
                yield from retention.keep_last(log, self._keep_last, self._unmirrored(log))
            except OutdatedError:
                pass  # the thread was deleted or has expired since, which leaves nothing to trim
        return reading.config_of(thread_id, ns, checkpoint["id"])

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
        run = self._runs.find(config["configurable"], thread_id)
        callers = config["configurable"].get("checkpoint_map")
        put = writing.PutWrites(
            ns, id, writes, str(task_id), task_path, callers, run, self._runs.hold(run, thread_id)
        )

        def attempt() -> Steps[None]:
            if writes:
                log = yield from self._storage.open(thread_id)
                if self._mirror and ns == ROOT:
                    self._mirror.expect_put(self._codec, log, put)
                yield from writing.store_writes(self._codec, log, put)

        try:
            yield from retrying(attempt)
        except TypeError as error:
            raise self._codec.refusal(writes, error) from None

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
                some = yield from listing.in_all_threads(self._codec, self._storage, query)
            else:
                thread_id, _, id = _locate(config)
                where = (thread_id, config["configurable"].get("checkpoint_ns"), id)
                some, _ = yield from listing.in_thread(self._codec, self._storage, *where, query)
            found.extend(some)
            return []

        yield select()
        yield from (self._listed(*one) for one in found)

    def _listed(
        self, log: ThreadLog, ns: str, entry: Entry
    ) -> Steps[builtins.list[CheckpointTuple]]:
        ids.stay_after(entry.id)
        try:
            return [(yield from reading.as_tuple(self._codec, log, ns, entry))]
        except OutdatedError:  # pruned since it was selected, or else really broken
            again = yield from self._get_tuple(reading.config_of(log.thread_id, ns, entry.id))
            return [again] if again else []

    def _get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Steps[Mapping[str, DeltaChannelHistory]]:
        """For each channel, the seed and the writes from which LangGraph rebuilds its value."""
        thread_id, ns, id = _locate(config)

        def attempt() -> Steps[Mapping[str, DeltaChannelHistory]]:
            if id is None:
                log, entry = yield from self._storage.read(thread_id, ns, None)
            else:
                log = yield from self._storage.open(thread_id)
                entry = yield from log.recall(ns, id)
                if channels and not (entry and entry.record):
                    raise writing.missing(thread_id, id)
            target = entry and entry.record
            return (yield from reading.delta_history(self._codec, log, ns, target, channels))

        return retrying(attempt)

    def _get_transcript(self, *, config: RunnableConfig, ref: Any) -> Steps[Any]:
        """The entries of a `TranscriptChannel`, as far as `ref` points."""
        thread_id, ns, id = _locate(config)

        def attempt() -> Steps[Any]:
            log = yield from self._storage.open(thread_id)
            return (yield from transcripts.read(self._codec, log, ns, id, ref))

        return retrying(attempt)

    def _delete_thread(self, thread_id: inputs.Id) -> Steps[None]:
        """Erase a thread's checkpoints, its named states and its transcript."""
        thread_id = inputs.identifier(thread_id, "thread_id")
        log, _ = yield from self._storage.read(thread_id, ROOT, None, use=False)
        ids.stay_after(log.deleted_up_to, log.head and log.head.id)

        def erase() -> Steps[None]:
            self._runs.doom(thread_id)
            return self._storage.erase(thread_id, ids.new_id())

        yield from self._mirror.delete(thread_id, erase) if self._mirror else erase()

    def _prune(
        self, thread_ids: Sequence[inputs.Id], *, strategy: str = "keep_latest"
    ) -> Steps[None]:
        """Remove all but the latest checkpoints of these threads or, with "delete", all."""
        chosen = strategy.strip().lower()
        if chosen not in (
            "keep_latest",
            "delete",
            "delete_all",
        ):  # the last is LangGraph's server's
            raise ValueError(f'strategy must be "keep_latest" or "delete", not {strategy!r}')

        def attempt(thread_id: str) -> Steps[None]:
            log = yield from self._settled(thread_id)
            spare_from = self._unmirrored(log)
            if chosen != "keep_latest" and spare_from is None:
                yield from self._storage.erase(thread_id, None)
            else:
                yield from retention.keep_latest(log, spare_from)

        for thread_id in inputs.identifiers(thread_ids, "thread_ids"):
            yield from retrying(lambda: attempt(thread_id))  # noqa: B023

    def _delete_for_runs(self, run_ids: Sequence[inputs.Id]) -> Steps[None]:
        """Remove the checkpoints whose metadata has one of these values as `run_id`."""
        wanted = set(inputs.identifiers(run_ids, "run_ids"))

        def attempt(thread_id: str) -> Steps[None]:
            log = yield from self._settled(thread_id)
            yield from retention.remove_runs(log, wanted)
            yield from self._settled(thread_id)

        found = yield from together(map(self._storage.threads_of_run, wanted))
        for thread_id in set().union(*found):
            yield from retrying(lambda: attempt(thread_id))  # noqa: B023

    def _copy_thread(self, source_thread_id: inputs.Id, target_thread_id: inputs.Id) -> Steps[None]:
        """Copy a thread's checkpoints and writes to a thread that has none."""
        source_id = inputs.identifier(source_thread_id, "source_thread_id")
        target_id = inputs.identifier(target_thread_id, "target_thread_id")

        def load() -> Steps[dict[str, list[Entry]]]:
            source, _ = yield from self._storage.read(source_id, ROOT, None)
            with source.exclusive():
                shelves = yield from reading.survey(source)
            yield from source.fill(
                v for s in shelves.values() for e in s if e.record for v in e.values()
            )
            return shelves

        shelves = yield from retrying(load)
        if source_id == target_id or not any(shelves.values()):
            return
        _, head = yield from self._storage.read(target_id, ROOT, None)
        if head is not None:
            raise ValueError(f"thread {target_id!r} has checkpoints; delete it before copying")
        yield from retrying(lambda: self._paste(shelves, target_id))
        yield from self._settled(target_id)

    def _paste(self, shelves: dict[str, builtins.list[Entry]], thread_id: str) -> Steps[None]:
        target, _ = yield from self._storage.read(thread_id, ROOT, None)
        if target.stamp:  # what an earlier attempt left
            yield from self._storage.erase(thread_id, None)
            target = yield from self._storage.open(thread_id)
        with target.exclusive():
            yield from target.paste(shelves)

    def _settled(self, thread_id: str) -> Steps[ThreadLog]:
        """The thread as it is now, with its transcript brought into step if that can be done."""
        log, _ = yield from self._storage.read(thread_id, ROOT, None, use=False)
        if self._mirror:
            yield from self._mirror.catch_up(self._codec, log)
        return log

    def _unmirrored(self, log: ThreadLog) -> str | None:
        """The id from which checkpoints must stay, as the transcript has yet to see them."""
        if self._mirror is None or self._mirror.in_step(log):
            return None
        return self._mirror.position(log) or ""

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
