"""Every fault that the tests inject, so that only this file knows where the package takes them."""

import contextlib

from langgraph_nappai import InMemoryCheckpointer, StorageError
from langgraph_nappai.backends.stored import claims, hold
from langgraph_nappai.checkpoint.backend import Position
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import run
from langgraph_nappai.mirror import backlog

LEASE = claims.LEASE


class Killed(BaseException):
    """Stands for the death of a process, so no handler of errors sees it."""


def shorten_holds(monkeypatch, seconds):
    """A holder that stops renewing can be taken over after this long."""
    (monkeypatch.setattr if monkeypatch else setattr)(claims, "LEASE", seconds)


def postpone_commits(monkeypatch):
    """What a run adds is stored only when the run needs it to be."""
    monkeypatch.setattr(hold, "DELAY", 600)


def postpone_retries(monkeypatch):
    """A transcript that could not be written waits for `flush`."""
    monkeypatch.setattr(backlog, "FIRST_PAUSE", 600)


def retry_now(saver):
    """What the timer of those retries does."""
    run(saver.threads.mirror.flush(gives_way=True))


def drop_at_once(monkeypatch, count):
    """`keep_last` frees its checkpoints as soon as so many are hidden."""
    monkeypatch.setattr(hold.StoredHold, "drops_at_once", count)


def forget(saver, thread_id="t"):
    """The next call knows nothing of the thread, as in a new worker."""
    if not isinstance(saver, InMemoryCheckpointer):
        saver.threads.backend.cache.discard(thread_id)


@contextlib.contextmanager
def replacing(owner, name, make):
    """Puts `make(the real one)` in the place of an attribute."""
    was_own, real = name in vars(owner), getattr(owner, name)
    setattr(owner, name, make(real))
    try:
        yield
    finally:
        setattr(owner, name, real) if was_own else delattr(owner, name)


def hidden_loop():
    """As under a LangGraph that no longer shows where a run begins."""
    return replacing(private, "starting_loop", lambda _: lambda: None)


def intercepting(target, handle):
    """Each write of a checkpointer or chat memory goes to `handle`, as a call that makes it.

    `handle` returns that call's result, or raises. It blocks its caller meanwhile.
    """

    def around(write):
        def steps(*arguments, **options):
            return handle(lambda: run(write(*arguments, **options)))
            yield

        return steps

    def around_hold(make):
        def made(*arguments):
            one = make(*arguments)
            add = one.add
            one.add = lambda *given, **named: handle(lambda: add(*given, **named))
            one.replace, one.erase = around(one.replace), around(one.erase)
            return one

        return made

    if isinstance(target, InMemoryCheckpointer):
        return replacing(target.threads.backend, "hold", around_hold)
    storage = target.threads.backend.database if hasattr(target, "threads") else target.backend
    return replacing(storage, "transact" if hasattr(storage, "transact") else "write", around)


@contextlib.contextmanager
def timing_out(target, is_slow=lambda: True):
    """Writes fail while `is_slow` says so, and land only when the yielded function is called."""
    held = []

    def handle(send):
        if not is_slow():
            return send()
        held.append(send)
        raise StorageError("the write timed out")

    def land():
        for send in held.copy():
            send()

    with intercepting(target, handle):
        yield land
    assert held


def before_write(target, action, is_due=lambda: True):
    """Runs `action` once, just before the first write at which `is_due` says so."""
    actions = [action]

    def handle(send):
        if actions and is_due():
            actions.pop()()
        return send()

    return intercepting(target, handle)


@contextlib.contextmanager
def dying_after(count, *targets):
    """Lets so many writes through, and is killed at the next."""
    left = [count]

    def handle(send):
        left[0] -= 1
        if left[0] == -1:
            raise Killed
        return send()

    with contextlib.ExitStack() as stack:
        for target in targets:
            stack.enter_context(intercepting(target, handle))
        yield


@contextlib.contextmanager
def outage(memory, lands=False):
    """Every call to a chat memory fails. If `lands`, it takes effect first."""

    def failing(real):
        def call(*arguments):
            if lands:
                yield from real(*arguments)
            raise StorageError("the memory is down")

        return call

    names = ("rows", "stamps", "oldest", "marks", "mark", "cleared_at", "write", "clear")
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(replacing(memory.backend, name, failing))
        yield


def leave_in_index(saver, thread_id, status, age):
    """As a worker on Cassandra did that died between two writes, so many seconds ago."""
    from langgraph_nappai.backends.cassandra import index

    then = now() - int(age * 10**6)
    entry = Position(then, thread_id, index.name_of("", status))
    run(index.write(saver.threads.backend.database, index.additions([entry], then, 0, 0)))


@contextlib.contextmanager
def cut_off(saver):
    """No write of a checkpointer gets through, so its holds lapse, as if its worker had died."""

    def refuse(send):
        raise StorageError("the database cannot be reached")

    with intercepting(saver, refuse):
        yield


def after_read(saver, action):
    """Runs `action` once, when the next read of rows has its result and has yet to return it."""
    actions = [action]

    def late(read):
        def steps(*arguments):
            found = yield from read(*arguments)
            if actions:
                actions.pop()()
            return found

        return steps

    return replacing(saver.threads.backend, "read_rows", late)
