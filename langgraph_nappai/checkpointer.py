"""The base of the public checkpointers: a saver, with threads, locks and named states."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from uuid import UUID

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import inbox
from langgraph_nappai.checkpoint.backend import Backend, Thread
from langgraph_nappai.checkpoint.metadata import MetadataRules, labels_of, metadata_of
from langgraph_nappai.checkpoint.run import Run
from langgraph_nappai.checkpoint.status import ThreadInfo, parse_status
from langgraph_nappai.checkpoint.turns import DEFAULT_TIMEOUT, Turn
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import MissingStateError, NappaiError, StorageError
from langgraph_nappai.core.private import running_config
from langgraph_nappai.core.steps import (
    DONE,
    Closing,
    Steps,
    arun,
    ready,
    retrying,
    run,
    together,
    twins,
)
from langgraph_nappai.format.serializer import DEFAULT
from langgraph_nappai.health import Health, HealthCheck
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.mirror.mirror import HistoryFactory
from langgraph_nappai.states import results
from langgraph_nappai.states.encoding import SavedState
from langgraph_nappai.states.results import OperationStatus, StateResult
from langgraph_nappai.threads import Threads
from langgraph_nappai.upkeep import SaverWithUpkeep

logger = logging.getLogger("langgraph_nappai")

INDEXED_METADATA = ("user_id",)
_LARGEST_LABEL = 16_000  # characters, as every read of the thread brings them along


def _mapping(given: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(given).__name__}")
    if not all(isinstance(key, str) for key in given):
        raise TypeError(f"the keys of {name} must be strings")
    return given


def _filter(given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    wanted = _mapping(given or {}, "filter")
    nested = (name for value in wanted.values() if isinstance(value, Mapping) for name in value)
    if operators := [name for name in (*wanted, *nested) if str(name).startswith("$")]:
        raise ValueError(f"filter has no operator {operators[0]}: each value must be equal")
    return wanted


class Checkpointer(SaverWithUpkeep, Closing):
    def __init__(
        self,
        backend: Backend,
        *,
        serde: SerializerProtocol | None,
        history: HistoryFactory | None,
        messages_key: str,
        keep_last: inputs.Count | None,
        busy_timeout: inputs.Duration | None,
        secret_names: Iterable[str],
    ) -> None:
        if isinstance(serde, ChatMemory):
            raise TypeError("serde must be a serializer; pass the chat memory as history=")
        threads = Threads(
            backend,
            serde or DEFAULT,
            history,
            messages_key,
            inputs.optional_count(keep_last, "keep_last", 1),
            inputs.seconds(busy_timeout, "busy_timeout", allow_zero=True),
        )
        super().__init__(threads, serde, MetadataRules(secret_names, backend.indexed))
        self.health_check = HealthCheck(self.serde, threads)

    def _get_thread(
        self, thread_id: inputs.Id, *, include_expired: bool = True
    ) -> Steps[ThreadInfo | None]:
        """A thread's status, interrupts, errors and metadata, or None if it is unknown.

        Args:
            include_expired: With False, a thread of which only the transcript is left gives None.
        """
        name = inputs.identifier(thread_id, "thread_id")
        expired_too = inputs.flag(include_expired, "include_expired")

        def attempt() -> Steps[ThreadInfo | None]:
            thread = yield from self.threads.turns.read(name, use=False)
            return (yield from self._describe(thread)) if thread.latest or expired_too else None

        return retrying(attempt)

    def _describe(self, thread: Thread) -> Steps[ThreadInfo | None]:
        """An id whose messages are kept must not look free."""
        if not thread.header.is_copying:
            yield from self.threads.backend.check_is_whole(thread)
        is_known = thread.latest or (yield from self._has_transcript(thread))
        return (yield from inbox.describe(self.serde, thread)) if is_known else None

    def _list_threads(
        self,
        *,
        status: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: inputs.Count | None = None,
        before: str | None = None,
        locked: bool | None = None,
        include_expired: bool = False,
    ) -> Steps[list[ThreadInfo]]:
        """Threads with this status and these metadata values, the last written first.

        Args:
            status: "finished", "interrupted", "error", "paused" or "pending".
            filter: Metadata values that must all be equal, such as `{"user_id": "ana"}`.
            limit: The most threads to return. By default there is no limit.
            before: The `cursor` of the last thread of the page before.
            locked: Only threads that a run or a `lock` has or, if False, that are free.
            include_expired: Also those of which only a transcript is left.
        """
        query = inbox.ThreadQuery(
            None if inputs.is_blank(status) else parse_status(str(status)),
            _filter(filter),
            inputs.optional_count(limit, "limit"),
            None if inputs.is_blank(before) else inbox.parse_cursor(before),
            None if inputs.is_blank(locked) else inputs.flag(locked, "locked"),
            self._has_transcript if inputs.flag(include_expired, "include_expired") else None,
        )
        return inbox.Search(self.serde, self.threads.turns, query).run()

    def _has_transcript(self, thread: Thread) -> Steps[bool]:
        if thread.header.kept_for is None:
            return ready(False)
        return self.threads.mirror.has_transcript(thread.id) if self.threads.mirror else ready(True)

    def _update_thread(self, thread_id: inputs.Id, metadata: Mapping[str, Any]) -> Steps[None]:
        """Set keys of a thread's metadata, or with None remove them. No checkpoint is made."""
        name, given = inputs.identifier(thread_id, "thread_id"), _mapping(metadata, "metadata")
        values = {k: str(v) if isinstance(v, UUID) else v for k, v in given.items()}
        thread = yield from self.threads.turns.read(name, use=False)
        if not (thread.latest or thread.labels or thread.header.kept_for is not None):
            raise ValueError(f"thread {name!r} does not exist; pass metadata in its first run")
        yield from metadata_of(thread.codec(self.serde), thread)  # which needs the thread's key
        labels = labels_of(self.serde, values, (yield from self.threads.backend.indexed_keys()))
        if any(len(label.note) > _LARGEST_LABEL for label in labels.values()):
            raise ValueError("a value in a thread's metadata may take 10,000 bytes at most")
        yield from self.threads.backend.label(thread, labels)

    def _delete_threads(
        self,
        thread_ids: Iterable[inputs.Id] | None = None,
        *,
        filter: Mapping[str, Any] | None = None,
        transcript_is_gone: bool = False,
    ) -> Steps[list[str]]:
        """Erase every thread with these metadata values, expired ones too; return their ids.

        Args:
            thread_ids: Erase these, in place of a `filter`.
            transcript_is_gone: As for `delete_thread`.
        """
        if thread_ids is not None:
            if filter is not None:
                raise ValueError("give either thread_ids or filter")
            names = inputs.identifiers(thread_ids, "thread_ids")
            yield from self._erase(names, transcript_is_gone)
            return names
        if not _filter(filter):
            raise ValueError("filter must not be empty, as that would erase every thread")
        query = inbox.ThreadQuery(metadata=_filter(filter), include_expired=lambda _: ready(True))
        search = inbox.Search(self.serde, self.threads.turns, query)
        found = yield from search.run()
        yield from self._erase([info.thread_id for info in found], transcript_is_gone)
        if search.unreadable:
            raise StorageError(
                f"{len(found)} threads were erased, but {len(search.unreadable)} unreadable ones "
                f"may match too, such as {search.unreadable[0]!r}: delete those by their ids"
            )
        return [info.thread_id for info in found]

    def _reindex(self) -> Steps[int]:
        """Enter every thread in the index, and return their number. It is safe during runs."""
        threads, turns = self.threads, self.threads.turns

        def enter(turn: Turn) -> Steps[bool]:
            return threads.reindex(turn.hold.thread.codec(self.serde), turn.hold)

        keys = yield from threads.backend.indexed_keys()
        names = yield from inbox.all_thread_ids(turns, include_expired=True)
        found = yield from together(turns.during(name, "write", enter, None) for name in names)
        yield from threads.backend.mark_indexed(keys)
        return sum(found)

    def _health(self) -> Steps[Health]:
        """Whether storage and the chat memory answer, and the key fits. This never raises."""
        return self.health_check.run()

    @contextmanager
    def lock(
        self, thread_id: inputs.Id, timeout: inputs.Duration | None = DEFAULT_TIMEOUT
    ) -> Iterator[ThreadInfo | None]:
        """For a `with` block: hold a thread as a run does, and give it as it is then, or None.

        Runs of this checkpointer use the hold meanwhile, one at a time. Do not take the lock again
        while you hold it.

        Args:
            timeout: Seconds to wait before raising `ThreadBusyError`, or None to wait for ever.
        """
        turn = self._turn_to_lock(thread_id)
        try:
            yield run(self._lock(turn, timeout))
        finally:
            run(self.threads.turns.give_up(turn))

    @asynccontextmanager
    async def alock(
        self,
        thread_id: inputs.Id,
        timeout: inputs.Duration | None = DEFAULT_TIMEOUT,  # noqa: ASYNC109
    ) -> AsyncIterator[ThreadInfo | None]:
        """The async form of `lock`. Both take the same lock."""
        turn = self._turn_to_lock(thread_id)
        try:
            yield await arun(self._lock(turn, timeout))
        finally:
            await arun(self.threads.turns.give_up(turn))

    def _turn_to_lock(self, thread_id: inputs.Id) -> Turn:
        return Turn(self.threads.turns, inputs.identifier(thread_id, "thread_id"), "lock")

    def _lock(self, turn: Turn, timeout: inputs.Duration | None) -> Steps[ThreadInfo | None]:
        yield from self.threads.turns.take(
            turn, inputs.seconds(timeout, "timeout", allow_zero=True)
        )
        return (yield from self._describe(turn.hold.thread))

    def _save(
        self,
        state: Any,
        key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        thread_id: inputs.Id | None = None,
        shared: bool = False,
    ) -> Steps[StateResult]:
        """Keep a copy of `state` under `key`, which is generated if blank.

        During a run, a key belongs to the run's thread. Outside a run, it is shared.

        Args:
            metadata: Stored with the state, and returned when it is loaded.
            thread_id: Use this thread's keys, wherever the call is made.
            shared: Use the shared keys, even during a run.
        """
        name = results.new_key() if inputs.is_blank(key) else results.clean_key(key)
        make_metadata = results.metadata_maker(metadata)
        owner = self._owner(thread_id, shared)
        backend, stored = self.threads.backend, dict[str, Any]()

        def make(saves: int) -> SavedState:
            stored.update(make_metadata(saves + 1))
            return backend.state_form.of(self.serde, saves + 1, state, stored)

        def save() -> Steps[StateResult]:
            yield from self._write_state(owner, name, make)
            return StateResult(OperationStatus.SAVED, name, self, stored, _state=state)

        result = yield from self._report("save", name, owner, save)
        if result.error:
            logger.warning("%s", result.error)
        return result

    def _load(
        self, key: str, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[StateResult]:
        """A copy of exactly what was saved under `key`. If nothing was, the status is `error`."""
        name, owner = results.clean_key(key), self._owner(thread_id, shared)

        def load() -> Steps[StateResult]:
            found = yield from self.threads.backend.read_state(owner, name)
            if found is None:
                raise MissingStateError("nothing is saved under that key")
            state, metadata = found.open(self.serde)
            return StateResult(OperationStatus.LOADED, name, self, metadata, _state=state)

        return self._report("load", name, owner, load)

    def _clear(
        self, key: str, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[StateResult]:
        """Remove what is saved under `key`, if anything is."""
        name, owner = results.clean_key(key), self._owner(thread_id, shared)

        def clear() -> Steps[StateResult]:
            yield from self._write_state(owner, name, lambda _: None)
            return StateResult(OperationStatus.SUCCESS, name, self)

        return self._report("clear", name, owner, clear)

    def _clear_all(
        self, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[list[str]]:
        """Remove every named state of one thread, or every shared one, and return their keys."""
        owner = self._owner(thread_id, shared)
        keys = yield from self.threads.backend.state_keys(owner)
        yield from together(self._write_state(owner, key, lambda _: None) for key in keys)
        return keys

    def _list_keys(
        self, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[list[str]]:
        """The keys of one thread's named states, or of the shared ones, sorted."""
        return self.threads.backend.state_keys(self._owner(thread_id, shared))

    def _owner(self, thread_id: inputs.Id | None, shared: bool) -> str | None:
        return results.owner(thread_id, shared, self.threads.has_served_graph)

    def _write_state(
        self, owner: str | None, key: str, make: Callable[[int], SavedState | None]
    ) -> Steps[None]:
        """A node's write counts only while its run has the thread, so it cannot undo a delete."""
        found = None if owner is None else Run.of(running_config(), self.threads.turns, owner)
        if found:
            found.hold.check()
        hold = found.hold if found and found.is_open else None
        return self.threads.backend.write_state(owner, key, make, hold)

    def _report(
        self, verb: str, key: str, owner: str | None, act: Callable[[], Steps[StateResult]]
    ) -> Steps[StateResult]:
        try:
            return (yield from retrying(act))
        except NappaiError as cause:
            error = f"cannot {verb} {key!r} in {results.scope_name(owner)}: {cause}"
            return StateResult(OperationStatus.ERROR, key, self, error=error, _cause=cause)

    def _flush(self) -> Steps[None]:
        """Write whatever the transcripts still lack, or raise `StorageError`."""
        return self.threads.mirror.flush() if self.threads.mirror else DONE

    def _close(self) -> Steps[None]:
        """Flush, then release connections. The chat memory stays open: it is the caller's."""
        try:
            yield from self.threads.turns.commit_all()
            if self.threads.mirror:
                yield from self.threads.mirror.close()
        finally:
            yield from self.threads.backend.close()

    get_thread, aget_thread = twins(_get_thread)
    list_threads, alist_threads = twins(_list_threads)
    update_thread, aupdate_thread = twins(_update_thread)
    delete_threads, adelete_threads = twins(_delete_threads)
    reindex, areindex = twins(_reindex)
    health, ahealth = twins(_health)
    clear_all, aclear_all = twins(_clear_all)
    save, asave = twins(_save)
    load, aload = twins(_load)
    clear, aclear = twins(_clear)
    list_keys, alist_keys = twins(_list_keys)
    flush, aflush = twins(_flush)
