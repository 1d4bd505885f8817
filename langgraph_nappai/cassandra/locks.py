"""A lock across processes: a lease, taken by a conditional write and renewed while it is held."""

from __future__ import annotations

import logging
import os
import random
import threading
import time
from contextlib import suppress

from langgraph_nappai.cassandra.database import Database
from langgraph_nappai.cassandra.layout import owner_key, statement
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import Steps, in_thread, run, sleep

logger = logging.getLogger("langgraph_nappai")

LEASE = 10  # seconds
_FAILURES_BORNE = 2

_SET = "UPDATE {locks} USING TTL ? SET holder = ? WHERE owner = ? "
_TAKE = statement(_SET + "IF holder IN (null, ?)")
_RENEW = statement(_SET + "IF holder = ?")
_RELEASE = statement("DELETE FROM {locks} WHERE owner = ? IF holder = ?")


class Lease:
    def __init__(self, database: Database, thread_id: str) -> None:
        self._database = database
        self._thread_id = thread_id
        self._holder = os.urandom(12).hex()
        self._released = threading.Event()
        self._good_until = 0.0

    def take(self, deadline: float) -> Steps[None]:
        failures, pause = 0, 0.02
        try:
            while True:
                try:
                    asked = time.monotonic()
                    if (yield from self._claim(_TAKE)):
                        if time.monotonic() - asked < LEASE / 2:
                            break
                        continue  # a slow answer, as on first connecting, may have used it up
                    failures = 0
                    if time.monotonic() >= deadline:
                        raise TimeoutError
                except StorageError:  # it may have been granted; asking again tells
                    failures += 1
                    if failures > _FAILURES_BORNE:
                        raise
                yield from sleep(min(random.uniform(0, pause), deadline - time.monotonic()))
                pause = min(2 * pause, 0.5)
        except TimeoutError:
            raise
        except BaseException:
            in_thread(lambda: run(self._give_up()))
            raise
        # A thread of its own, so that the lease outlasts a blocked event loop.
        threading.Thread(target=self._keep, name="nappai-lease", daemon=True).start()

    def release(self) -> Steps[None]:
        self._released.set()
        held_throughout = time.monotonic() < self._good_until
        yield from self._give_up()
        if not held_throughout:
            raise StorageError(
                f"the lock on thread {self._thread_id!r} could not be renewed for {LEASE} s, "
                "so another worker may have held it meanwhile"
            )

    def _claim(self, cql: str) -> Steps[bool]:
        asked = time.monotonic()
        values = (LEASE, self._holder, owner_key(self._thread_id), self._holder)
        [(granted, *_)] = yield from self._database.query(cql, *values)
        if granted:
            self._good_until = asked + LEASE - 1  # a TTL counts whole seconds
        return bool(granted)

    def _keep(self) -> None:
        pause = LEASE / 5
        while not self._released.wait(pause):
            try:
                if not run(self._claim(_RENEW)):
                    self._good_until = 0.0
                    return
                pause = LEASE / 5
            except StorageError as error:
                logger.warning("cannot renew the lock on thread %r: %s", self._thread_id, error)
                pause = 0.2
                if time.monotonic() > self._good_until:
                    return

    def _give_up(self) -> Steps[None]:
        for _ in range(_FAILURES_BORNE):
            with suppress(StorageError):  # at worst the lease runs out by itself
                yield from self._database.query(_RELEASE, owner_key(self._thread_id), self._holder)
                return
