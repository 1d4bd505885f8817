"""What the package raises, besides `ValueError` and `TypeError` for a call that is wrong."""

from __future__ import annotations

from langgraph_nappai.core.secrets import masked


class NappaiError(Exception):
    """The base of this package's errors."""


class StorageError(NappaiError):
    """Storage cannot be reached, refused a request, or holds something unusable."""


class UnreadableError(StorageError):
    """Storage works, but this thread or state cannot be opened with what the caller has."""


class WrongKeyError(UnreadableError):
    """The data is encrypted, and the caller has no key or another one."""


class UnreadableMessageError(StorageError):
    """A row of a transcript is not a message."""


class OutdatedError(StorageError):
    """A thread changed under an operation. A caller sees this only after several retries."""


class MissingCheckpointError(NappaiError):
    """A run was started from a checkpoint that is not stored, or is no longer."""


class ThreadDeletedError(NappaiError):
    """The thread was deleted while this run was in flight."""


class ThreadBusyError(NappaiError, TimeoutError):
    """Another run, or a `lock`, has the thread. Nothing was run or stored."""


class ResumeError(NappaiError):
    """The thread is gone, has moved on, or waits at a node that this graph lacks."""


class ThreadLimitError(NappaiError):
    """`max_threads` is reached, and no thread can be dropped."""


class DivergedError(NappaiError):
    """A thread has gone on both in the source of a copy and in its target."""


class NamedStateError(NappaiError):
    """A save, load or clear has the status `error`."""


class MissingStateError(NamedStateError, LookupError):
    """Nothing is saved under the key of a load."""


class StateStorageError(NamedStateError, StorageError):
    """A save, load or clear has failed because storage has."""


def damaged(what: str) -> UnreadableError:
    return UnreadableError(f"stored data is damaged: {what}")


def reason_of(error: BaseException) -> str:
    """For a report."""
    text = str(error) if isinstance(error, NappaiError) else f"{type(error).__name__}: {error}"
    return masked(text)


def deleted(thread_id: str) -> ThreadDeletedError:
    return ThreadDeletedError(f"thread {thread_id!r} was deleted while this run was in flight")


def check_format(found: int, known: int, what: str) -> None:
    if found > known:
        raise UnreadableError(
            f"{what} is stored in format {found}, and this release reads format {known}: "
            "upgrade langgraph-nappai"
        )
