"""Other programs' servers, on loopback, for as long as a test needs them."""

import contextlib
import os
import signal
import socket
import subprocess
import time


@contextlib.contextmanager
def listening(command, port, **options):
    """Runs a command until it takes connections on `port`, and ends it as Ctrl-C would."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            deadline = time.monotonic() + 120
            while not _answers(port):
                assert process.poll() is None, f"{command[0]} ended"
                assert time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.1)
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
