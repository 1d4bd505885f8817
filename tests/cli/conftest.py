import io
import json
import os
from typing import NamedTuple

import pytest

from langgraph_nappai.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one line of a command that failed."""
        assert self.status != 0
        [line] = self.err.splitlines()
        assert line.startswith("nappai: ")
        return line


@pytest.fixture
def nappai(capsys, monkeypatch):
    """Runs the command in this process, with none of the variables that it reads."""
    for name in list(os.environ):
        if name.startswith(("CASSANDRA_", "ASTRA_DB_", "PG")) or name.endswith("_AES_KEY"):
            monkeypatch.delenv(name)

    def call(*arguments, typed=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return call


@pytest.fixture
def file(tmp_path):
    return tmp_path / "agent.db"
