"""The checkpointer's calls for Nappai's named states: save, load and clear by key."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from langgraph_nappai.checkpoint.run import Run
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import MissingStateError, NappaiError
from langgraph_nappai.core.private import running_config
from langgraph_nappai.core.steps import (
    Steps,
    retrying,
    together,
    twins,
)
from langgraph_nappai.saver import Saver
from langgraph_nappai.states import results
from langgraph_nappai.states.encoding import Origin, SavedState
from langgraph_nappai.states.results import OperationStatus, StateResult

logger = logging.getLogger("langgraph_nappai")


class NamedStates(Saver):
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
            return backend.state_form.of(self.serde, saves + 1, state, stored, Origin(now(), False))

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

    clear_all, aclear_all = twins(_clear_all)
    save, asave = twins(_save)
    load, aload = twins(_load)
    clear, aclear = twins(_clear)
    list_keys, alist_keys = twins(_list_keys)
