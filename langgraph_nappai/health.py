"""Whether a worker can do its job: its storage answers, and its key opens what is there."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.backend import ThreadSearch
from langgraph_nappai.core.errors import (
    NamedStateError,
    NappaiError,
    OutdatedError,
    UnreadableError,
    WrongKeyError,
)
from langgraph_nappai.core.steps import DONE, Steps, together
from langgraph_nappai.format.serializer import encrypts, load_whole
from langgraph_nappai.states.encoding import SerializedState
from langgraph_nappai.threads import Threads

_PROBE = "nappai-health"
_SAMPLE = 8  # threads


@dataclass(frozen=True, slots=True)
class Health:
    """What `health` found.

    Attributes:
        ok: Whether the checkpointer's storage and its chat memory both answered.
        latency: The seconds that they took.
        backlog: The number of threads whose transcript could not be written yet.
        error: Why it is not `ok`, or None.
    """

    ok: bool
    latency: float
    backlog: int
    error: str | None


class HealthCheck:
    def __init__(self, serde: SerializerProtocol, threads: Threads) -> None:
        self._serde = serde
        self._threads = threads
        self._key_fits = False

    def run(self) -> Steps[Health]:
        began, error, mirror = time.monotonic(), None, self._threads.mirror
        try:
            reading = self._threads.backend.read(_PROBE, use=False)
            yield from together([reading, mirror.has_transcript(_PROBE) if mirror else DONE])
            if not self._key_fits:
                yield from self._check_key()
        except Exception as cause:
            error = str(cause) if isinstance(cause, NappaiError) else type(cause).__name__
        backlog = mirror.backlog() if mirror else 0
        return Health(error is None, time.monotonic() - began, backlog, error)

    def _check_key(self) -> Steps[None]:
        """The latest threads vote, so that one worker with a wrong key does not fail all others."""
        latest, _ = yield from self._threads.backend.find(ThreadSearch(), None, _SAMPLE)
        checks = [self._check_thread(one.thread_id) for one in latest[:_SAMPLE]]
        votes = yield from together(map(_vote, checks or (yield from self._other_checks())))
        against = [vote for vote in votes if isinstance(vote, WrongKeyError)]
        if len(against) > votes.count(True):
            raise against[0]
        self._key_fits = True in votes

    def _other_checks(self) -> Steps[list[Steps[bool]]]:
        """Without threads, as in a new process with only its transcripts stored, the rest votes."""
        memory = self._threads.mirror and self._threads.mirror.memory
        sessions, _ = (yield from memory.backend.sessions(None)) if memory else ([], None)
        if sessions:
            return [self._check_session(id) for id in sessions[:_SAMPLE]]
        keys = yield from self._threads.backend.state_keys(None)
        return [self._check_state(key) for key in keys[:_SAMPLE]]

    def _check_thread(self, thread_id: str) -> Steps[bool]:
        thread = yield from self._threads.backend.read(thread_id, use=False)
        record, codec = thread.latest and thread.latest.record, thread.codec(self._serde)
        if record is None:
            return False
        yield from thread.load([record.body], codec.cipher)
        load_whole(codec.inner, (record.body.type, codec.chunker.join(record.body)))
        yield from self._check_session(thread_id)
        return not codec.cipher or not isinstance(record.body.literal, bytes)

    def _check_session(self, id: str) -> Steps[bool]:
        mirror = self._threads.mirror
        session = (yield from mirror.session(id)) if mirror else None
        return bool(session and (yield from session.rows(1)) and not session.under_other_keys)

    def _check_state(self, key: str) -> Steps[bool]:
        state = yield from self._threads.backend.read_state(None, key)
        if not isinstance(state, SerializedState):
            return False
        with suppress(NamedStateError):
            state.origin(self._serde)
        return "+" in state.kind or not encrypts(self._serde)


def _vote(check: Steps[bool]) -> Steps[bool | WrongKeyError]:
    """A check says whether the key opened something. What is not encrypted says nothing of it."""
    try:
        return (yield from check)
    except WrongKeyError as error:
        return error
    except (UnreadableError, OutdatedError):
        return False
