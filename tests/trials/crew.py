"""Starting, killing and watching the worker processes of a trial."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.freezing import frozen
from tests.trials import journal

PROJECT = Path(__file__).parents[2]


class Crew:
    def __init__(self, environment, folder):
        self._environment = os.environ | environment | {"LANGGRAPH_STRICT_MSGPACK": "true"}
        self._folder = folder
        self.journals = folder / "journals"
        self.journals.mkdir()
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self._workers):
            self.kill(name)

    def start(self, *names, prefix=()):
        for name in names:
            with (self._folder / f"{name}.log").open("a") as log:
                self._workers[name] = self._run("worker", name, prefix=prefix, stderr=log)

    def kill(self, name):
        worker = self._workers.pop(name)
        worker.kill()
        worker.wait()

    def frozen(self, name, outside=()):
        return frozen(self._workers[name].pid, outside)

    def stop(self):
        for worker in self._workers.values():
            worker.terminate()
        assert {worker.wait(120) for worker in self._workers.values()} == {0}

    def events(self, since=0.0):
        return [event for event in journal.read(self.journals) if event.ended > since]

    def wait_until(self, condition, what):
        """Wait until the events from now on meet a condition."""
        since = time.monotonic()
        while not condition(self.events(since)):
            if time.monotonic() > since + 120:
                for worker in self._workers.values():
                    worker.send_signal(signal.SIGUSR1)
                time.sleep(1)
                raise TimeoutError(f"no {what}; see the logs in {self._folder}")
            time.sleep(0.2)

    def work(self, count):
        """Wait until every worker has been told `count` more times that something is stored."""

        def each_has(events):
            done = [event.worker for event in events if not event.error]
            return all(done.count(name) >= count for name in self._workers)

        self.wait_until(each_has, "progress")

    def check(self):
        checker = self._run("checker", stdout=subprocess.PIPE, text=True)
        findings, _ = checker.communicate()
        assert checker.returncode == 0
        return findings.splitlines()

    def _run(self, module, *arguments, prefix=(), **options):
        command = [sys.executable, "-m", f"tests.trials.{module}", self.journals, *arguments]
        return subprocess.Popen([*prefix, *command], env=self._environment, cwd=PROJECT, **options)
