"""Making a chat memory's storage fail for a while."""

import contextlib

from langgraph_nappai import StorageError


class Outage:
    def __init__(self, memory):
        self._backend = memory._backend

    @contextlib.contextmanager
    def __call__(self, lands=False):
        """Every call fails. If `lands`, it takes effect first, as when an answer is lost."""
        names = ("rows", "stamps", "oldest", "marks", "mark", "cleared_at", "write", "clear")

        def failing(real):
            def call(*args):
                if lands:
                    yield from real(*args)
                raise StorageError("the memory is down")

            return call

        for name in names:
            setattr(self._backend, name, failing(getattr(self._backend, name)))
        try:
            yield
        finally:
            for name in names:
                delattr(self._backend, name)
