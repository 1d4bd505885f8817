"""A saver that can go back to before a message. `rewind.py` explains how."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.saver import Saver
from langgraph_nappai.checkpoint.writing import missing
from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import Steps, retrying, twins
from langgraph_nappai.format.records import ROOT
from langgraph_nappai.mirror.rewind import Rewind, Rewinder, at

T = TypeVar("T")


class RewindingSaver(Saver):
    _messages_key: str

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
            log, head = yield from self._threads.read(name)
            log, head = yield from self._hooks.refresh(log.codec(self.serde), log, head, False)
            return (yield from self._rewinder(log).config_before(head, wanted)) if head else None

        return retrying(attempt)

    def _get_tuple(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        """The checkpoint that `config` names, or the latest of its namespace."""
        rewind = Rewind.named_by(config)
        return self._read_rewind(config, rewind) if rewind else super()._get_tuple(config)

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Steps[RunnableConfig]:
        """Store a checkpoint as a child of the one that `config` names."""
        if rewind := Rewind.named_by(config):
            config = yield from self._store_rewind(config, rewind)
        return (yield from super()._put(config, checkpoint, metadata, new_versions))

    def _put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Steps[None]:
        """Store what a task wrote after the checkpoint that `config` names."""
        if rewind := Rewind.named_by(config):
            config = yield from self._store_rewind(config, rewind)
        yield from super()._put_writes(config, writes, task_id, task_path)

    def _get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Steps[Mapping[str, DeltaChannelHistory]]:
        """For each channel, the seed and the writes from which LangGraph rebuilds its value."""
        if rewind := Rewind.named_by(config):
            return self._on_thread(config, lambda thread: thread.delta_history(rewind, channels))
        return super()._get_delta_channel_history(config=config, channels=channels)

    def _get_transcript(self, *, config: RunnableConfig, ref: Any) -> Steps[Any]:
        """The entries of a `TranscriptChannel`, as far as `ref` points."""
        if rewind := Rewind.named_by(config):
            source, base = yield from self._on_thread(config, lambda thread: thread.base_of(rewind))
            config = at(config, (base or source).id)
        return (yield from super()._get_transcript(config=config, ref=ref))

    def _read_rewind(self, config: RunnableConfig, rewind: Rewind) -> Steps[CheckpointTuple | None]:
        source = yield from super()._get_tuple(at(config, rewind.source_id))
        if source is None:
            return None
        return (yield from self._on_thread(config, lambda thread: thread.read(rewind)))

    def _store_rewind(self, config: RunnableConfig, rewind: Rewind) -> Steps[RunnableConfig]:
        def store(thread: Rewinder) -> Steps[None]:
            stored = yield from thread.log.recall(ROOT, rewind.own_id)
            if not (stored and stored.record):
                put = yield from thread.request(rewind)
                parts = put.checkpoint, cast(CheckpointMetadata, put.metadata), put.new_versions
                yield from self._put(at(config, put.parent_id), *parts)

        if not rewind.own_id:  # it has not been read, so the write cannot be based on it
            raise missing(_thread_of(config), str(rewind))
        yield from self._on_thread(config, store)
        return at(config, rewind.own_id)

    def _on_thread(self, config: RunnableConfig, act: Callable[[Rewinder], Steps[T]]) -> Steps[T]:
        def attempt() -> Steps[T]:
            log = yield from self._threads.open(_thread_of(config))
            return (yield from act(self._rewinder(log)))

        return retrying(attempt)

    def _rewinder(self, log: ThreadLog) -> Rewinder:
        return Rewinder(log.codec(self.serde), log, self._messages_key)

    config_before, aconfig_before = twins(_config_before)
    get_tuple, aget_tuple = twins(_get_tuple)
    put, aput = twins(_put)
    put_writes, aput_writes = twins(_put_writes)
    get_delta_channel_history, aget_delta_channel_history = twins(_get_delta_channel_history)
    get_transcript, aget_transcript = twins(_get_transcript)


def _thread_of(config: RunnableConfig) -> str:
    return inputs.identifier(config["configurable"].get("thread_id"), "thread_id")
