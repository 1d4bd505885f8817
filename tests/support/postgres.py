"""Real PostgreSQL and PgBouncer servers on loopback, from PATH or from Debian's place."""

import contextlib
import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import langgraph_nappai
from tests.support.chat_worker import until
from tests.support.programs import listening
from tests.support.server import free_port

PATH = os.pathsep.join([*os.get_exec_path(), *glob.glob("/usr/lib/postgresql/*/bin"), "/usr/sbin"])
_USER = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # neither runs as root
_numbers = itertools.count()


def program(name):
    return shutil.which(name, path=PATH)


class Postgres(contextlib.ExitStack):
    """Only the role `postgres` needs no password."""

    def __init__(self, *settings):
        super().__init__()
        self.port = free_port()
        self.url = f"host=127.0.0.1 port={self.port} user=postgres"
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        if _USER:
            shutil.chown(self._folder, _USER)
        flags = [
            "-h 127.0.0.1",
            f"-p {self.port}",
            f"-k {self._folder}",
            *(f"-c {s}" for s in settings),
        ]
        self._options = ["--log=log", f"--options={' '.join(flags)}"]
        self._call("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        (self._folder / "data/pg_hba.conf").write_text(rules)
        self._call("pg_ctl", *self._options, "start")
        self.callback(self._call, "pg_ctl", "--mode=immediate", "stop")

    def restart(self, mode):
        self._call("pg_ctl", *self._options, f"--mode={mode}", "restart")

    @contextlib.contextmanager
    def silent(self):
        """Its sockets stay open and take data, and nothing answers."""
        import psutil

        from tests.support.freezing import frozen

        pid = int((self._folder / "data/postmaster.pid").read_text().split()[0])
        with frozen(pid), contextlib.ExitStack() as stack:
            children = psutil.Process(pid).children()  # none is reaped while it is frozen
            for child in children:
                child.suspend()
                stack.callback(child.resume)
            still = {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}
            until(lambda: {child.status() for child in children} <= still)
            yield

    def execute(self, sql, url=None):
        import psycopg

        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, options=""):
        name = f"database_{next(_numbers)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return f"{self.url} dbname={name}"

    @contextlib.contextmanager
    def behind_pgbouncer(self):
        """Yields the address of a pooler in transaction mode, with three connections."""
        port, settings = free_port(), self._folder / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\n* = {self.url}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\n"
        )
        with listening([program("pgbouncer"), "-q", settings], port, user=_USER):
            yield f"host=127.0.0.1 port={port} user=postgres"

    def _call(self, name, *arguments):
        command = [Path(program("initdb")).with_name(name), "-D", self._folder / "data", *arguments]
        subprocess.run(command, user=_USER, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


class Schemas(contextlib.ExitStack):
    """It has the methods of `Tables`. A test's tables are in a schema that is dropped after it."""

    def __init__(self, server):
        super().__init__()
        self.server, self.schema = server, f"schema_{next(_numbers)}"
        self.callback(server.execute, f"DROP SCHEMA IF EXISTS {self.schema} CASCADE")

    def prefix(self):
        return f"t{next(_numbers)}"

    def saver(self, table_prefix=None, **options):
        place = self.server.url, self.schema, table_prefix or self.prefix()
        return self.enter_context(langgraph_nappai.PostgresCheckpointer(*place, **options))

    def memory(self, table_name=None, **options):
        place = self.server.url, self.schema, table_name or self.prefix()
        return self.enter_context(langgraph_nappai.PostgresChatMemory(*place, **options))

    def environment(self):
        return {"POSTGRES_URL": self.server.url, "POSTGRES_SCHEMA": self.schema}

    def rows(self):
        names = self.server.execute(
            f"SELECT tablename FROM pg_tables WHERE schemaname = '{self.schema}'"
        )
        return [
            row for (name,) in names for row in self.server.execute(f"TABLE {self.schema}.{name}")
        ]

    def contents(self):
        return b"".join(
            c if isinstance(c, bytes) else str(c).encode() for row in self.rows() for c in row
        )
