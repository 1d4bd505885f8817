"""Other programs' servers, on loopback, for as long as a test needs them."""

import contextlib
import os
import signal
import socket
import subprocess

from tests.support.chat_worker import until


@contextlib.contextmanager
def listening(command, port, **options):
    """Runs a command until it takes connections on `port`, and ends it as Ctrl-C would."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            until(lambda: process.poll() is not None or _answers(port), seconds=120)
            assert process.poll() is None, f"{command[0]} ended"
            yield
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
