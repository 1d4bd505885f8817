"""Taking turns at a thread.

Callers in this process queue here, and only the first of them asks the backend for a hold. A turn
may let others use its hold, one at a time: a `lock` lets in every run of its checkpointer, and a
run lets in the calls that are made from inside it.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from langgraph_nappai.checkpoint.backend import LONG, Backend, Purpose, Thread
from langgraph_nappai.core import private
from langgraph_nappai.core.concurrency import KeyedLock, after_fork
from langgraph_nappai.core.errors import NappaiError, ThreadBusyError, deleted
from langgraph_nappai.core.steps import (
    DONE,
    Steps,
    followed_by,
    in_thread,
    is_blocking,
    run,
    sleep,
    together,
)

logger = logging.getLogger("langgraph_nappai")

T = TypeVar("T")
DEFAULT_TIMEOUT = 30  # seconds
_CLOSING = 0.05  # seconds in which an event loop closes a stream that was dropped

# The runs that a caller is inside. A node has them in its config, and the loop that consumes a
# stream in its context.
RUNS_KEY = private.HIDDEN_CONFIG_PREFIX + "nappai_runs"
streaming: ContextVar[tuple[Turn, ...]] = ContextVar("nappai_runs", default=())


class Turn:
    def __init__(self, turns: Turns, thread_id: str, purpose: Purpose) -> None:
        self.turns = turns
        self.thread_id = thread_id
        self.purpose = purpose
        self.is_long = purpose in LONG
        self.hold = turns.backend.hold(thread_id, purpose)
        self.parent: Turn | None = None  # whose hold it uses in place of its own
        self.is_open = True
        self.is_taken = False
        self.was_overtaken = False  # by a run that the consumer of its stream began
        self.arrived_at = 0  # the thread's stamp when this began to wait
        self.users = {self}  # itself, and those that use its hold or wait to
        self.pid = os.getpid()

    @property
    def is_inside_run(self) -> bool:
        parent = self.parent
        return bool(parent and parent.is_long and (parent.purpose == "run" or parent.is_inside_run))

    def lets_in(self, purpose: Purpose, inside: tuple[Turn, ...]) -> bool:
        if not (self.is_open and self.is_taken):
            return False
        if self.purpose == "lock":
            if purpose == "erase" and self.hold.error:  # or its holder would never be told
                return False
            outer = self.parent if self.parent and self.parent.is_long else None
            return purpose != "lock" and (outer is None or outer.lets_in(purpose, inside))
        return self.is_long and self in inside and purpose != "erase"


class Turns:
    def __init__(self, backend: Backend, busy_timeout: float | None) -> None:
        self.backend = backend
        self.busy_timeout = busy_timeout
        # Other brief holds are soon over, so even a `busy_timeout` of 0 waits for those.
        self.write_timeout = max(busy_timeout or 0, DEFAULT_TIMEOUT)
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._guard = threading.RLock()
        self._queues: KeyedLock[Turn] = KeyedLock()  # by thread id, or by the turn that lets in

    def __deepcopy__(self, memo: dict[int, Any]) -> Turns:
        return self  # a config that names a run may be copied

    def read(self, thread_id: str, *, use: bool = True) -> Steps[Thread]:
        """The thread as it is now, with all that this process has added to it."""
        for turn in self._queues.owners(thread_id)[:1]:
            yield from _commit_quietly(turn)
        return (yield from self.backend.read(thread_id, use=use))

    def await_closing(self, thread_id: str) -> Steps[None]:
        """A `break` does not close an async stream. Its event loop does, a few moments later."""
        until, callers = time.monotonic() + _CLOSING, private.running_config().get(RUNS_KEY, ())
        for turn in self._queues.owners(thread_id)[:1]:
            while turn.purpose == "run" and turn.is_open and turn not in callers:
                if (turn.is_long and time.monotonic() > until) or (yield from is_blocking()):
                    return
                yield from sleep(0.001)

    def commit_all(self) -> Steps[None]:
        """Let a search find what the runs of this process have added."""
        yield from together(map(_commit_quietly, self._queues.holders()))

    def during(
        self,
        thread_id: str,
        purpose: Purpose,
        work: Callable[[Turn], Steps[T]],
        timeout: float | None,
        *,
        gives_way: bool = False,
    ) -> Steps[T]:
        """Do `work` in a turn of its own."""
        turn = Turn(self, thread_id, purpose)

        def take_and_work() -> Steps[T]:
            yield from self.take(turn, timeout, gives_way=gives_way)
            return (yield from work(turn))

        return self.finish(turn, take_and_work())

    def finish(self, turn: Turn, work: Steps[T]) -> Steps[T]:
        """Do `work`, and end the turn whatever comes of it."""
        try:
            result = yield from work
            yield from self.give_up(turn)
        except BaseException as error:
            yield from self.give_up_after(turn, error)
            raise
        return result

    def take(self, turn: Turn, timeout: float | None, *, gives_way: bool = False) -> Steps[None]:
        """Wait for the thread, or raise `ThreadBusyError`. Whatever happens, give it up later.

        With `gives_way`, only brief holds are waited for.
        """
        began = time.monotonic()
        others = [one for one in streaming.get() if one is not turn and one.is_open]
        if turn.is_long and any(one.thread_id == turn.thread_id for one in others):
            yield from self.await_closing(turn.thread_id)
        try:
            ahead = yield from self._queue(turn, timeout, gives_way)
            if turn.parent and turn.purpose != "erase":
                with self._guard:
                    turn.hold.check()  # a delete may have passed it just now
                    turn.hold = turn.parent.hold
                yield from turn.hold.confirm()
                first_stamp: int | None = turn.hold.thread.header.stamp
            else:
                left = timeout and max(timeout - (time.monotonic() - began), 0)
                yield from turn.hold.take(left, gives_way)
                first_stamp = turn.hold.first_stamp
        except TimeoutError:
            waited = time.monotonic() - began
            how = f"still locked after {timeout:g} s" if timeout and waited >= timeout else "locked"
            raise ThreadBusyError(
                f"thread {turn.thread_id!r} is {how}: another run or lock() has it"
            ) from None
        turn.arrived_at = (first_stamp if ahead is None else ahead) or 0
        turn.is_taken = True
        if turn.parent and turn.purpose == "erase":
            yield from self._hand_to_lock(turn, turn.parent)

    def _hand_to_lock(self, erase: Turn, lock: Turn) -> Steps[None]:
        """A lock outlasts a delete by its own checkpointer, as it goes on with that one's hold."""
        with self._guard:
            if lock not in self._holders(erase.thread_id):  # another delete has passed it
                return
            old, lock.hold = lock.hold, erase.hold
            erase.hold.purpose = "lock"
            old.lose(deleted(erase.thread_id))
        with suppress(NappaiError):
            yield from old.release()

    def give_up(self, turn: Turn) -> Steps[None]:
        """End a turn. This raises if what it added may not count.

        Ctrl-C or a cancellation may cut it short anywhere, and a second call then does the rest.
        """
        if turn.pid != os.getpid():
            return
        with self._guard:
            is_shared = turn.parent is not None or len(turn.users) > 1
            must_confirm = turn.is_open and turn.is_taken and is_shared
            turn.is_open = turn.is_long = False
        if must_confirm:
            yield from followed_by(turn.hold.confirm, self._leave(turn, turn))
        else:
            yield from self._leave(turn, turn)

    def give_up_after(self, turn: Turn, error: BaseException) -> Steps[None]:
        """End a turn without hiding `error`. A caller that was cancelled cannot wait for that."""
        if not isinstance(error, Exception):
            turn.is_long = False
            in_thread(lambda: run(self.give_up(turn)))
            return
        try:
            yield from self.give_up(turn)
        except NappaiError as second:
            logger.debug("thread %r was not given up cleanly: %s", turn.thread_id, second)

    def _queue(self, turn: Turn, timeout: float | None, gives_way: bool) -> Steps[int | None]:
        """Wait for the others in this process. If there were any, return the stamp on arrival."""
        with self._guard:
            turn.parent = self._host(turn)
            if turn.parent:
                turn.parent.users.add(turn)
            key = turn.parent or turn.thread_id
            holders = self._holders(key)
            if not holders:
                waiting, hold = self._queues.enter(key, turn, timeout), None
            elif turn.purpose == "erase":
                waiting, hold = self._pass(turn, holders, timeout), None
            elif gives_way and any(one.is_long for one in (*holders, *self._queues.owners(key))):
                raise TimeoutError
            else:
                waiting, hold = self._queues.enter(key, turn, timeout), holders[0].hold
        stamp = hold.thread.header.stamp if hold and hold.first_stamp is not None else None
        yield from waiting
        return hold.first_stamp if hold and stamp is None else stamp  # it had yet to read

    def _pass(self, erase: Turn, holders: list[Turn], timeout: float | None) -> Steps[None]:
        """A delete waits for no run."""
        key, first = erase.parent or erase.thread_id, holders[0]
        if not (first.is_taken or erase.parent or first.purpose == "erase"):
            return DONE  # the first waits for another process, and keeps its place
        waiting = self._queues.enter(key, erase, timeout, goes_next=True)
        if any(one.is_long for one in holders):
            first.hold.lose(deleted(erase.thread_id))
            self._queues.leave(key, first)
        return waiting

    def _holders(self, key: str | Turn) -> list[Turn]:
        """The first in a queue, then the turn that uses its hold, and so on."""
        found = []
        while owners := self._queues.owners(key):
            key = owners[0]
            found.append(key)
        return found

    def _host(self, turn: Turn) -> Turn | None:
        """The innermost turn that lets this one in."""
        holders = self._holders(turn.thread_id)
        inside = (*streaming.get(), *private.running_config().get(RUNS_KEY, ())) if holders else ()
        return next((one for one in reversed(holders) if one.lets_in(turn.purpose, inside)), None)

    def _leave(self, turn: Turn, user: Turn) -> Steps[None]:
        """The last user of a turn's hold releases it."""
        with self._guard:
            turn.users.discard(user)
            if turn.users:
                return
        if turn.parent and turn.parent.hold is turn.hold:
            yield from self._make_way(turn)
        else:
            yield from followed_by(turn.hold.release, self._make_way(turn))

    def _make_way(self, turn: Turn) -> Steps[None]:
        self._queues.leave(turn.parent or turn.thread_id, turn)
        if turn.parent:
            yield from self._leave(turn.parent, turn)


def _commit_quietly(turn: Turn) -> Steps[None]:
    if turn.is_taken:
        with suppress(NappaiError):  # its holder will be told
            yield from turn.hold.commit()


_all: weakref.WeakSet[Turns] = weakref.WeakSet()


def _forget_the_parents_turns() -> None:
    for turns in _all:
        turns.reset()


after_fork(_forget_the_parents_turns)
