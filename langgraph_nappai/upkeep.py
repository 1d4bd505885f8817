"""The saver's calls that remove and copy whole checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from langgraph_nappai.checkpoint import copying, retention
from langgraph_nappai.checkpoint.metadata import labels_of
from langgraph_nappai.checkpoint.turns import Turn
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import new_id, now, stay_after
from langgraph_nappai.core.errors import NappaiError
from langgraph_nappai.core.steps import Steps, together, twins
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.serializer import split_serde
from langgraph_nappai.saver import Saver

_STRATEGIES = ("keep_latest", "delete", "delete_all")  # LangGraph's server passes the last


class SaverWithUpkeep(Saver):
    def _delete_thread(
        self, thread_id: inputs.Id, *, transcript_is_gone: bool = False
    ) -> Steps[None]:
        """Erase a thread's checkpoints, its named states and its transcript.

        If that is in a chat memory other than this checkpointer's, nothing is erased.

        Args:
            transcript_is_gone: Erase the rest all the same, as that memory no longer exists.
        """
        return self._erase([inputs.identifier(thread_id, "thread_id")], transcript_is_gone)

    def _erase(self, thread_ids: list[str], transcript_is_gone: bool) -> Steps[None]:
        turns, mirror = self.threads.turns, self.threads.mirror

        def erase(turn: Turn) -> Steps[None]:
            thread = turn.hold.thread
            if mirror:  # first, or a failure would leave the thread to be refilled from it
                yield from mirror.clear(thread.id)
            stay_after(thread.id, thread.deleted_up_to, thread.latest and thread.latest.id)
            yield from turn.hold.erase(new_id(thread.id))

        if not inputs.flag(transcript_is_gone, "transcript_is_gone"):
            yield from together(map(self._check_transcript_is_here, thread_ids))
        yield from together(
            turns.during(id, "erase", erase, turns.write_timeout) for id in thread_ids
        )

    def _check_transcript_is_here(self, thread_id: str) -> Steps[None]:
        """The thread is all that links its messages to their user, so it must not go first."""
        if memory := (yield from self.threads.other_memory(thread_id)):
            raise NappaiError(
                f"nothing was erased: the messages of thread {thread_id!r} are in {memory}. "
                "Pass that as history= or, if it no longer exists, pass transcript_is_gone=True"
            )

    def _prune(
        self, thread_ids: Sequence[inputs.Id], *, strategy: str = "keep_latest"
    ) -> Steps[None]:
        """Remove all but the latest checkpoints of these threads or, with "delete", all."""
        chosen = strategy.strip().lower()
        if chosen not in _STRATEGIES:
            raise ValueError(f'strategy must be "keep_latest" or "delete", not {strategy!r}')

        def prune(codec: Codec, turn: Turn) -> Steps[None]:
            spare_from = yield from self.threads.project(codec, turn.hold)
            if chosen == "keep_latest" or spare_from is not None:
                yield from retention.hide(turn.hold, retention.all_but_latest(spare_from))
                yield from retention.drop(turn.hold, spare_from)
            elif turn.hold.thread.header.stamp:
                yield from self.threads.remove_checkpoints(turn.hold)

        return self._each(inputs.identifiers(thread_ids, "thread_ids"), prune)

    def _delete_for_runs(self, run_ids: Sequence[inputs.Id]) -> Steps[None]:
        """Remove the checkpoints whose metadata has one of these values as `run_id`."""
        wanted = set(inputs.identifiers(run_ids, "run_ids"))

        def remove(codec: Codec, turn: Turn) -> Steps[None]:
            hold, latest = turn.hold, turn.hold.thread.latest
            yield from self.threads.project(codec, hold)
            yield from retention.hide(hold, retention.of_runs(wanted))
            if hold.thread.latest != latest:  # the transcript follows, while it can still compare
                hold.change(stamp=max(now(), hold.thread.header.stamp + 1))
                yield from self.threads.settle(codec, turn)
            if hold.thread.latest or hold.thread.header.namespaces:
                yield from retention.drop(hold, None)
            elif latest:
                yield from self.threads.remove_checkpoints(hold)

        yield from self.threads.turns.commit_all()
        names = yield from self.threads.backend.threads_of_runs(wanted)
        yield from self._each(names, remove)

    def _copy_thread(self, source_thread_id: inputs.Id, target_thread_id: inputs.Id) -> Steps[None]:
        """Copy a thread's checkpoints and writes to a thread that has none."""
        source = inputs.identifier(source_thread_id, "source_thread_id")
        target = inputs.identifier(target_thread_id, "target_thread_id")
        turns, (_, cipher) = self.threads.turns, split_serde(self.serde)
        taken = yield from copying.take(turns, source, self.serde, cipher)

        def store(turn: Turn) -> Steps[None]:
            hold = turn.hold
            if hold.thread.latest:
                raise ValueError(f"thread {target!r} has checkpoints; delete it before copying")
            stamp = max(now(), taken.header.stamp)
            header = taken.header._replace(stamp=stamp, mirrored="", copied="", kept_for=None)
            if header.status == "pending":  # the copy has no worker to lose
                header = header._replace(status="paused")
            indexed = yield from self.threads.backend.indexed_keys()
            labels = dict.fromkeys(hold.thread.labels) | labels_of(
                self.serde, taken.metadata, indexed
            )
            yield from hold.replace(header, taken.survey, labels, cipher)
            codec = hold.thread.codec(self.serde)
            yield from self.threads.upgrade(codec, hold, is_used=True)
            yield from self.threads.project(codec, hold)

        if source != target and any(taken.survey.values()):
            yield from turns.during(target, "copy", store, turns.busy_timeout)

    def _each(
        self, thread_ids: Iterable[str], change: Callable[[Codec, Turn], Steps[None]]
    ) -> Steps[None]:
        """Change some threads side by side, each when its turn comes."""

        def work(turn: Turn) -> Steps[None]:
            codec = turn.hold.thread.codec(self.serde)
            yield from self.threads.upgrade(codec, turn.hold)
            yield from change(codec, turn)

        turns, names = self.threads.turns, dict.fromkeys(thread_ids)
        yield from together(turns.during(n, "write", work, turns.busy_timeout) for n in names)

    delete_thread, adelete_thread = twins(_delete_thread)
    prune, aprune = twins(_prune)
    delete_for_runs, adelete_for_runs = twins(_delete_for_runs)
    copy_thread, acopy_thread = twins(_copy_thread)
