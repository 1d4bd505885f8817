"""The public `copy_threads`: which threads, one after another, and the report."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from langgraph_nappai.checkpoint.inbox import all_thread_ids
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import DivergedError, reason_of
from langgraph_nappai.core.steps import Steps, together, twins
from langgraph_nappai.format.serializer import encrypts
from langgraph_nappai.transfer import states
from langgraph_nappai.transfer.exporting import Export
from langgraph_nappai.transfer.savers import SaverReader, reader_of
from langgraph_nappai.transfer.thread import ThreadCopy
from langgraph_nappai.transfer.transcripts import memory_of, session_ids

logger = logging.getLogger("langgraph_nappai")


@dataclass(frozen=True, slots=True)
class CopyReport:
    """What `copy_threads` did with each thread.

    Attributes:
        copied: The ids of the threads that were written.
        skipped: The ids of those that the target has already, or that have moved on there.
        failed: The reason, by id, for each thread that could not be copied.
        diverged: Those of `skipped` that have gone on both here and in one of LangGraph's savers.
    """

    copied: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    diverged: list[str] = field(default_factory=list)


def _copy_threads(
    source: BaseCheckpointSaver[Any],
    target: BaseCheckpointSaver[Any],
    thread_ids: Iterable[inputs.Id] | None = None,
    progress: Callable[[str, int, int | None], object] | None = None,
) -> Steps[CopyReport]:
    """Copy threads from any saver into one of ours, or back. `acopy_threads` is the async form.

    Run again, it finishes what was cut short.
    Between two of ours it also copies named states, thread metadata and transcripts. A thread
    that has moved on in the target is left alone, and one that fails does not stop the rest.

    Args:
        source: Any LangGraph saver. It is only read.
        target: Any saver, if the source is one of ours. Its `serde` encodes and encrypts the copy.
        thread_ids: The threads to copy. By default all, and the shared named states too.
        progress: Called after each thread with its id, the number done and the total.
    """
    _check(source, target, progress)
    origin = source if isinstance(source, Checkpointer) else reader_of(source, target.serde)
    if isinstance(origin, SaverReader):
        yield from origin.check()
    if thread_ids is None:
        names = yield from _all_ids(origin, target)
    else:
        names = inputs.identifiers(thread_ids, "thread_ids")
    if memory_of(source) and isinstance(target, Checkpointer) and not memory_of(target):
        logger.warning("transcripts are not copied: the target has no chat memory as history=")
    report, names = CopyReport(), list(dict.fromkeys(names))
    for done, name in enumerate(names, 1):
        try:
            changed = yield from _copy_one(origin, target, name)
        except DivergedError:
            logger.warning("thread %r has gone on in both places, so it is not copied", name)
            report.skipped.append(name)
            report.diverged.append(name)
        except Exception as error:
            report.failed[name] = reason_of(error)
        else:
            (report.copied if changed else report.skipped).append(name)
        if progress:
            progress(name, done, len(names))
    if thread_ids is None and isinstance(source, Checkpointer) and isinstance(target, Checkpointer):
        yield from _copy_shared_states(source, target, report)
    return report


def _copy_one(
    source: Checkpointer | SaverReader, target: BaseCheckpointSaver[Any], id: str
) -> Steps[bool]:
    if isinstance(target, Checkpointer):
        return ThreadCopy(source, target, id).run()
    assert isinstance(source, Checkpointer)
    return Export(source, target, id).run()


def _check(source: object, target: object, progress: object) -> None:
    if not isinstance(source, BaseCheckpointSaver):
        raise TypeError(f"source must be a LangGraph saver, not {type(source).__name__}")
    if not isinstance(target, BaseCheckpointSaver):
        raise TypeError(f"target must be a LangGraph saver, not {type(target).__name__}")
    if not (isinstance(source, Checkpointer) or isinstance(target, Checkpointer)):
        raise TypeError("the source or the target must be a langgraph_nappai checkpointer")
    if getattr(source, "threads", source) is getattr(target, "threads", target):
        raise ValueError("source and target are the same checkpointer")
    old, new = memory_of(source), memory_of(target)
    is_bare = not getattr(target, "has_own_serde", target.serde is not BaseCheckpointSaver.serde)
    exposes_messages = old and old.keys.encrypts and new and not new.keys.serdes
    if is_bare and (encrypts(source.serde) or exposes_messages):
        raise ValueError(
            "the source is encrypted, and the copy would not be: give the target a serde. "
            "For a plain copy, pass serde=ExactSerializer()"
        )
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")


def _all_ids(source: Checkpointer | SaverReader, target: object) -> Steps[list[str]]:
    """All are taken at the start, as a thread that is written meanwhile moves up the list."""
    if isinstance(source, SaverReader):
        return (yield from source.thread_ids())
    names = (yield from all_thread_ids(source.threads.turns))[::-1]
    if not isinstance(target, Checkpointer):
        threads = yield from together(source.threads.backend.read_header(name) for name in names)
        return [
            name for name, one in zip(names, threads, strict=True) if one.status or one.is_legacy
        ]
    if (memory := memory_of(source)) and memory_of(target):
        names += yield from session_ids(memory)
    backend = source.threads.backend
    others = sorted({*(yield from backend.state_owners())} - {*names})
    keys = yield from together(map(backend.state_keys, others))
    names += [name for name, some in zip(others, keys, strict=True) if some]
    names += yield from backend.left_by_other_saver()  # each fails, and says how to copy it
    return names


def _copy_shared_states(
    source: Checkpointer, target: Checkpointer, report: CopyReport
) -> Steps[None]:
    for key in (yield from source.threads.backend.state_keys(None)):
        try:
            yield from states.copy_state(source, target, None, key)
        except Exception as error:
            report.failed[f"shared:{key}"] = reason_of(error)


copy_threads, acopy_threads = twins(_copy_threads)
