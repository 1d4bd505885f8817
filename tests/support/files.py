"""A new SQLite file for each saver and memory of a test."""

import contextlib
import itertools

from langgraph_nappai import SqliteChatMemory, SqliteCheckpointer


class Files(contextlib.ExitStack):
    """It has the methods of `Tables`, with a file's name in place of a prefix."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._numbers = itertools.count()

    def prefix(self):
        return f"{next(self._numbers)}.db"

    def contents(self):
        return b"".join(
            file.read_bytes() for file in self.folder.iterdir() if "-shm" not in file.name
        )

    def saver(self, name=None, **options):
        made = SqliteCheckpointer(self.folder / (name or self.prefix()), **options)
        return self.enter_context(made)

    def memory(self, name=None, **options):
        made = SqliteChatMemory(self.folder / (name or self.prefix()), **options)
        return self.enter_context(made)
