"""A real PostgreSQL server on loopback, from the programs on PATH or in Debian's place."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.server import free_port


@contextlib.contextmanager
def postgres() -> Iterator[str]:
    """Yields its connection string."""
    path = os.pathsep.join([*os.get_exec_path(), *glob.glob("/usr/lib/postgresql/*/bin")])
    initdb = shutil.which("initdb", path=path)
    if initdb is None:
        raise SystemExit("no initdb found: install PostgreSQL's server, or choose other parts")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # it will not run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(program: str, *arguments: str) -> None:
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8")
        # Like the Cassandra node, it acknowledges a write before syncing it to disk.
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c synchronous_commit=off"
        call("pg_ctl", "--log=log", f"--options={options}", "start")
        try:
            yield f"host=127.0.0.1 port={port} user=postgres"
        finally:
            call("pg_ctl", "--mode=immediate", "stop")
