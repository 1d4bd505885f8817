"""Stopping a process for a while, as a debugger or a closed lid does."""

import contextlib
import sqlite3

import psutil

from tests.support.chat_worker import until


@contextlib.contextmanager
def frozen(pid, outside=()):
    """It stops `outside` any write to these SQLite files, which would block every other writer."""
    process = psutil.Process(pid)
    with contextlib.ExitStack() as stack:
        for path in outside:
            db = sqlite3.connect(path, timeout=60, isolation_level=None)
            stack.enter_context(contextlib.closing(db)).execute("BEGIN IMMEDIATE")
        process.suspend()
        until(lambda: process.status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        process.resume()
