"""Worker processes of examples/chat_service.py, whose model and bank a test can watch and hold up.

Both append each call to a file. A call then waits while the file `hold` exists, and raises while
the file `fail` does.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

PROJECT = Path(__file__).parents[2]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@contextmanager
def serving(arguments, **environment):
    """Runs Python with these arguments and `--fd`, and yields a client that has its `process`."""
    foreign = ("CASSANDRA_CONTACT_POINTS", "ASTRA_", "NAPPAI_MODEL")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    # Requests wait in the socket's backlog until the worker has started.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [sys.executable, *arguments, "--fd", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=kept | environment,
            cwd=PROJECT,
        )
    # Without keep-alive, no request meets a connection that the server is closing.
    limits = httpx.Limits(max_keepalive_connections=0)
    try:
        with httpx.Client(base_url=url, timeout=90, limits=limits, trust_env=False) as client:
            client.process = process
            yield client
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


class Calls:
    def __init__(self, folder):
        self.folder = Path(folder)

    def record(self, line):
        with open(self.folder / "calls", "a") as file:
            file.write(line + "\n")
        until(lambda: not (self.folder / "hold").exists())
        if (self.folder / "fail").exists():
            raise ConnectionError("no answer")

    def starting(self, prefix):
        path = self.folder / "calls"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line for line in lines if line.startswith(prefix)]

    @contextmanager
    def made_to(self, what):
        (self.folder / what).touch()
        try:
            yield
        finally:
            (self.folder / what).unlink()


def main(folder, _, fd):
    import uvicorn

    from examples import chat_agent, chat_service

    calls = Calls(folder)

    class WatchedModel(chat_agent.ScriptedModel):
        def _stream(self, messages, *args, **kwargs):
            calls.record(f"model {messages[-1].text}")
            yield from super()._stream(messages, *args, **kwargs)

    chat_agent.ScriptedModel = WatchedModel
    chat_agent.pay = lambda order, idempotency_key: calls.record(f"pay {order} {idempotency_key}")
    uvicorn.run(chat_service.app, fd=int(fd), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
