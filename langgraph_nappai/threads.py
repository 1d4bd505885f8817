"""What the holder of a thread sees to besides its checkpoints: status, labels, transcript, trim."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import retention, writing
from langgraph_nappai.checkpoint.backend import Backend, Hold, Labels, Thread
from langgraph_nappai.checkpoint.metadata import relabel, to_note
from langgraph_nappai.checkpoint.progress import current_header, progress_of
from langgraph_nappai.checkpoint.run import Run
from langgraph_nappai.checkpoint.turns import Turn, Turns
from langgraph_nappai.core.errors import StorageError, ThreadBusyError, ThreadDeletedError
from langgraph_nappai.core.secrets import masked
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Status
from langgraph_nappai.history.backend import ChatBackend
from langgraph_nappai.mirror.mirror import HistoryFactory, Mirror
from langgraph_nappai.mirror.thread_mirror import noted

_LONGEST_ERROR = 2000  # characters
_NO_MEMORY = "none:"  # noted by a thread whose labels are kept only for its named states
_REFILL_TIMEOUT = 2  # seconds that a reader waits for another to bring a thread back


class Threads:
    def __init__(
        self,
        backend: Backend,
        serde: SerializerProtocol,
        history: HistoryFactory | None,
        messages_key: str,
        keep_last: int | None,
        busy_timeout: float | None,
    ) -> None:
        self.backend = backend
        self.turns = Turns(backend, busy_timeout)
        self.mirror = None if history is None else Mirror(history, messages_key, self.turns, serde)
        self.messages_key = str(messages_key).strip()
        self.has_served_graph = False
        self._keep_last = keep_last

    def note_begin(self, codec: Codec, run: Run, passed: Mapping[str, Any]) -> Steps[None]:
        """Put the thread in its user's index, and say that a run is under way.

        New input counts only from its first checkpoint. If it died before that, whoever took the
        thread over would run what was due already.
        """
        hold, self.has_served_graph = run.hold, True
        run.overtake()
        yield from self.upgrade(codec, hold, passed, is_used=True)
        header = hold.thread.header
        run.status_before, run.stamp_before, run.has_begun = header.status, header.stamp, True
        if hold.thread.latest and (run.is_resume or run.status_before == "finished"):
            hold.change(status="pending")
        if run.is_resume or run.loop.durability == "exit":  # a node runs before the first put
            yield from run.commit()

    def add_checkpoint(
        self,
        serde: SerializerProtocol,
        turn: Turn,
        put: writing.PutRequest,
        passed: Mapping[str, Any],
    ) -> Steps[None]:
        """Add a checkpoint, and to the thread's metadata what its caller has `passed`."""
        hold, mirror = turn.hold, self.mirror
        codec = hold.thread.codec(serde)
        if put.ns != ROOT:
            yield from writing.add_checkpoint(codec, hold, put)
            return
        given = mirror.messages_of(hold.thread, put) if mirror else None
        status: Status = "paused"
        if isinstance(turn, Run):
            turn.check_not_overtaken(put.checkpoint["id"])
            status = turn.status_if_due(put.checkpoint["channel_values"], put.new_versions)
        record, appended = yield from writing.add_checkpoint(codec, hold, put, status)
        if passed or not isinstance(turn, Run):
            yield from self.upgrade(codec, hold, passed, is_used=True)
        if mirror:
            yield from mirror.plan(codec, hold.thread, record, given, appended)

    def note_end(
        self, serde: SerializerProtocol, run: Run, error: BaseException | None
    ) -> Steps[None]:
        if not run.has_begun:
            return
        hold = run.hold
        codec = hold.thread.codec(serde)
        try:
            if not run.was_overtaken:  # or else the status is that of the other run
                yield from _note_status(codec, run, run.failure(error))
            yield from self._tidy(codec, run)
        except BaseException:
            if self.mirror and not hold.error:  # what it added may be stored all the same
                self.mirror.retry_later(serde, hold.thread)
            raise

    def settle(self, codec: Codec, turn: Turn) -> Steps[None]:
        """After a change outside any run, do what the end of a run does."""
        if not turn.is_inside_run:
            progress = yield from progress_of(codec, turn.hold.thread)
            turn.hold.change(status=progress.status, error=None)
            yield from self._tidy(codec, turn)

    def upgrade(
        self,
        codec: Codec,
        hold: Hold,
        passed: Mapping[str, Any] | None = None,
        *,
        is_used: bool = False,
    ) -> Steps[None]:
        """Bring the header and the labels up to date, if they are of an older format or `is_used`.

        A thread that is used keeps its labels for as long as this checkpointer's memory keeps
        its messages.
        """
        thread, mirror = hold.thread, self.mirror
        if not (is_used or thread.header.is_legacy):
            return
        labels: Labels = {}
        if passed or thread.labels or thread.header.is_legacy:
            indexed = yield from self.backend.indexed_keys()
            labels = yield from relabel(codec, thread, passed or {}, indexed)
        upgraded = (yield from current_header(codec, thread)) if thread.header.is_legacy else None
        with thread.guard:
            header = upgraded or thread.header
            if is_used and header.is_copying:
                header = header._replace(is_copying=False)
            if is_used and mirror:
                header = header._replace(kept_for=mirror.kept_for)
            if labels or header != thread.header or (is_used and not header.stamp):
                hold.add(header, labels=labels)

    def reindex(self, codec: Codec, hold: Hold) -> Steps[bool]:
        """Give a thread its status and scopes, and say whether there is such a thread."""
        thread = hold.thread
        if not (thread.latest or thread.header.kept_for is not None):
            return False
        yield from self.upgrade(codec, hold, is_used=not thread.header.is_copying)
        return True

    def read(self, serde: SerializerProtocol, thread_id: str, *, absorbing: bool) -> Steps[Thread]:
        """The thread as it is now. With `absorbing`, also what others added to its transcript."""
        thread = yield from self.turns.read(thread_id)
        yield from self.backend.check_is_whole(thread)
        if not (absorbing and self.mirror and (yield from self.mirror.is_out_of_step(thread))):
            return thread

        def absorb(turn: Turn) -> Steps[None]:
            if not (turn.is_inside_run or turn.hold.thread.header.is_copying):
                yield from self.absorb(turn.hold.thread.codec(serde), turn.hold)

        # Without checkpoints a failure must be raised, or the chat would seem empty.
        ignored = (StorageError,) if thread.latest else ()
        with suppress(ThreadBusyError, ThreadDeletedError, *ignored):
            timeout = 0 if thread.latest else _REFILL_TIMEOUT
            yield from self.turns.during(thread_id, "write", absorb, timeout, gives_way=True)
        return (yield from self.turns.read(thread_id))

    def absorb(self, codec: Codec, hold: Hold) -> Steps[None]:
        if self.mirror:
            yield from self.upgrade(codec, hold)
            latest = hold.thread.latest
            yield from self.mirror.absorb(codec, hold)
            if latest is None and hold.thread.latest:
                yield from self.upgrade(codec, hold, is_used=True)

    def project(self, codec: Codec, hold: Hold) -> Steps[str | None]:
        """Write the transcript. If that fails, return the oldest id that it still needs."""
        if self.mirror is None:
            return None
        yield from self.mirror.project(codec, hold)
        return self.mirror.needed_from(hold.thread)

    def remove_checkpoints(self, hold: Hold) -> Steps[None]:
        """Its labels stay with any named states, or the erasure of their user would miss those."""
        thread = hold.thread
        is_link = thread.labels and thread.header.kept_for is None
        if is_link and (yield from self.backend.state_keys(thread.id)):
            hold.change(kept_for=self.backend.ttl, mirrored=_NO_MEMORY)
        yield from hold.erase(None)

    def other_memory(self, thread_id: str) -> Steps[str | None]:
        """Where a thread's transcript is, in words, unless this checkpointer's memory has it."""
        header = yield from self.backend.read_header(thread_id)
        memory = noted(header)[0]
        is_gone = memory.startswith("ram:") and memory not in ChatBackend.in_this_process
        if is_gone or memory == _NO_MEMORY or not (memory or header.kept_for is not None):
            return None
        is_here = self.mirror and (yield from self.mirror.is_in(memory, thread_id))
        return None if is_here else _described(memory)

    def _tidy(self, codec: Codec, turn: Turn) -> Steps[None]:
        if self.mirror or self._keep_last:
            yield from turn.hold.confirm()
            spare_from = yield from self.project(codec, turn.hold)
            if self._keep_last and not turn.is_inside_run:
                yield from retention.keep_last(turn.hold, self._keep_last, spare_from)


def _note_status(codec: Codec, run: Run, failure: BaseException | None) -> Steps[None]:
    hold = run.hold
    if run.was_refused:
        hold.change(status=run.status_before)
    elif run.loop.status == "done" and not failure:
        hold.change(status="finished" if hold.thread.latest else None, error=None)
    else:
        progress = yield from progress_of(codec, hold.thread)
        status, note = run.final_status(progress, failure), None
        if status == "error" and not progress.errors:
            note = to_note(codec.serde, masked(repr(failure))[:_LONGEST_ERROR])
        hold.change(status=status, error=note)


def _described(memory: str) -> str:
    kind = memory.partition(":")[0]
    kinds = {
        "": "a chat memory",
        "other": "another library's history",
        "ram": "an InMemoryChatMemory",
        "sqlite": "another SQLite chat memory",
    }
    return kinds.get(kind, f"the chat table {kind}")
