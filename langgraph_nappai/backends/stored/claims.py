"""Holding a thread among processes.

A worker writes a *claim* among the thread's rows, and then reads the thread with all its claims.
Whoever sees no rival has the thread. A claim is renewed while its worker lives; once it has lapsed,
the next worker takes the thread over.
"""

from __future__ import annotations

import logging
import random
import time
import weakref
from abc import abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING

from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.backends.stored.rows import CHECKPOINTS, CLAIMS, Change, Claim, Delete, Put
from langgraph_nappai.backends.stored.thread import StoredThread
from langgraph_nappai.checkpoint.backend import LONG, Hold, Purpose
from langgraph_nappai.core.concurrency import Alarm
from langgraph_nappai.core.errors import NappaiError, StorageError, UnreadableError, deleted
from langgraph_nappai.core.steps import Steps, in_thread, outcome, run, sleep
from langgraph_nappai.format.chunks import new_nonce

if TYPE_CHECKING:
    from langgraph_nappai.backends.stored.backend import StoredBackend

logger = logging.getLogger("langgraph_nappai")

LEASE = 10  # seconds for which a holder's claim counts without renewal
_WAITERS_LEASE = 4
_MANY_HOLDS = 16
_LONGEST_DELAY = LEASE / 4  # seconds; each renewal commits too
_LONGEST_POLL = 0.25  # seconds


def new_tag() -> str:
    return new_nonce().hex()


class Pace:
    """How long a step may wait to be stored.

    When many runs keep a worker's processor busy, each step is slow only because of the others. To
    commit every one of those apart would slow them all further.
    """

    def __init__(self) -> None:
        self.holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._clocks = time.monotonic(), time.process_time()
        self._is_busy = False

    def delay(self, usual: float) -> float:
        if (holds := len(self.holds)) < _MANY_HOLDS:
            return usual
        if (passed := time.monotonic() - self._clocks[0]) > 0.1:
            self._is_busy = time.process_time() - self._clocks[1] > 0.8 * passed
            self._clocks = time.monotonic(), time.process_time()
        return max(usual, min(usual * holds, _LONGEST_DELAY)) if self._is_busy else usual


class ClaimedHold(Hold):
    thread: StoredThread

    def __init__(self, backend: StoredBackend, thread_id: str, purpose: Purpose) -> None:
        super().__init__(purpose)
        self._backend = backend
        self._thread_id = thread_id
        self._owner = layout.THREAD + thread_id
        self._id = self._tag = ""  # of its claim
        self._ticket = 0
        self._is_waiting = self._is_taken = self._is_released = False
        self._is_in_doubt = False  # a write that failed may still be on its way
        self._claimed_at = 0.0
        self._renewal: Alarm | None = None

    @abstractmethod
    def _write_claim(self, claim: Change) -> Steps[None]: ...

    @abstractmethod
    def _take_over(self, thread: StoredThread, claims: list[Claim]) -> Steps[None]:
        """Remove the claims of others, and see to it that they can change nothing from now on."""

    @abstractmethod
    def _renew(self) -> Steps[None]: ...

    def take(self, timeout: float | None, gives_way: bool) -> Steps[None]:
        if not self._backend.is_prepared:
            yield from self._backend.prepare_to_write()
        self._ticket = yield from self._backend.ticket()
        self._id = self._new_id()
        began, attempts = time.monotonic(), 0
        while rivals := (yield from self._attempt()):
            waited, attempts = time.monotonic() - began, attempts + 1
            must_leave = gives_way and any(rival.purpose in LONG for rival in rivals)
            # Of two that claim at once, each sees the other. The earlier one tries again.
            is_tie = attempts < 3 and all(rival.ticket > self._ticket for rival in rivals)
            if not is_tie and (must_leave or (timeout is not None and waited >= timeout)):
                raise TimeoutError
            pause = random.uniform(0.002, 0.01) * len(rivals) + waited / 20
            yield from sleep(min(pause, _LONGEST_POLL))
        self._is_taken = True
        self._backend.pace.holds.add(self)
        self._renewal = Alarm(LEASE / 4, self._keep_renewing)

    def _new_id(self) -> str:
        return new_tag()

    def _claim(self, tag: str, lease: float) -> Put:
        life = lease + layout.CLAIM_OUTLIVES if tag else lease
        note = f"{self.purpose} {self._ticket} {tag}"
        return Put(CHECKPOINTS, CLAIMS, self._id, note, None, life)

    def _own_claim(self) -> Put:
        return self._claim(self._tag, LEASE)

    def _no_claim(self) -> Delete:
        return Delete(CHECKPOINTS, CLAIMS, self._id)

    def _attempt(self) -> Steps[list[Claim]]:
        """Take the thread, or return those who are in the way."""
        if self._is_waiting and (rivals := self._rivals((yield from self._read_header()))):
            if time.monotonic() > self._claimed_at + 1:
                yield from self._wait()
            return rivals
        while True:
            self._tag = new_tag()
            yield from self._write_claim(self._own_claim())
            try:
                thread = yield from self._read()
            except UnreadableError:
                if self.purpose != "erase":  # which damage must not stop
                    raise
                thread = yield from self._read_header()
            self.thread = thread
            if self.first_stamp is None:
                self.first_stamp = thread.header.stamp
            own = thread.claims.get(self._id)
            if rivals := self._rivals(thread):
                yield from self._wait()
                return rivals
            if not (own and own.is_live and own.tag == self._tag):  # it was held up for long
                self._id = new_tag()
            elif others := [one for one in thread.claims.values() if one.tag and one is not own]:
                self._is_in_doubt = True
                yield from self._take_over(thread, others)
                self._is_in_doubt = False
            else:
                return []

    def _rivals(self, thread: StoredThread) -> list[Claim]:
        def is_ahead(claim: Claim) -> bool:
            if claim.tag:
                is_evicted = self.purpose == "erase" and claim.purpose in LONG
                return not (is_evicted or claim.tag in thread.ledger.voids)
            is_earlier = (claim.ticket, claim.id) < (self._ticket, self._id)
            return is_earlier and (self.purpose != "erase" or claim.purpose == "erase")

        others = (claim for claim in thread.claims.values() if claim.id != self._id)
        return [claim for claim in others if claim.is_live and is_ahead(claim)]

    def _wait(self) -> Steps[None]:
        self._is_waiting, self._claimed_at = True, time.monotonic()
        return self._write_claim(self._claim("", _WAITERS_LEASE))

    def _read(self) -> Steps[StoredThread]:
        known = self._backend.cache.get(self._thread_id)
        return StoredThread(self._backend, self._thread_id, known).read(known)

    def _read_header(self) -> Steps[StoredThread]:
        thread = StoredThread(self._backend, self._thread_id)
        yield from thread.read_header(despite_damage=self.purpose == "erase")
        if not self._is_taken:
            self.thread = thread
        return thread

    def _lost(self, now: StoredThread) -> NappaiError:
        """Note that another has taken the thread, which is as it is `now`."""
        error: NappaiError = StorageError(
            f"the hold on thread {self._thread_id!r} could not be renewed, "
            "and another worker has taken the thread"
        )
        is_erasing = any(c.purpose == "erase" and c.id != self._id for c in now.claims.values())
        if is_erasing or now.epoch not in (None, self.thread.epoch):
            error = deleted(self._thread_id)
        self.lose(error)
        return self.error or error

    def _keep_renewing(self) -> None:
        pause = LEASE / 4
        try:
            run(self._renew())
            run(self.commit())  # in case that has failed before
        except NappaiError as error:
            if not (self.error or self._is_released):
                logger.warning("cannot renew the hold on thread %r: %s", self._thread_id, error)
            pause /= 10
        with self.thread.guard:
            if not (self.error or self._is_released):
                self._renewal = Alarm(pause, self._keep_renewing)

    def _stop(self) -> None:
        self._is_released = True
        self._backend.pace.holds.discard(self)
        if self._renewal:
            self._renewal.cancel()

    def _abandon(self) -> Steps[None]:
        """Give the thread up after a failure, without waiting long for storage that has failed."""
        self._stop()
        self._backend.cache.discard(self._thread_id)

        def let_go() -> None:
            for pause in (0, 0.5, 2):
                time.sleep(pause)
                with suppress(NappaiError):  # at worst the claim lapses by itself
                    return run(self._let_go())

        with suppress(TimeoutError):
            yield from outcome(in_thread(let_go), _LONGEST_POLL)

    def _let_go(self) -> Steps[None]:
        return self._write_claim(self._no_claim())
