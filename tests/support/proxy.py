"""A relay on loopback between one worker and the tests' server, which can hold traffic back."""

import contextlib
import dataclasses
import socket
import threading

from cassandra.policies import WhiteListRoundRobinPolicy


class Proxy(contextlib.ExitStack):
    def __init__(self, credential):
        super().__init__()
        self._target = credential._hosts()[0]
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = self._listener.getsockname()[1]
        self.credential = dataclasses.replace(credential, contact_points=f"127.0.0.1:{port}")
        self.cluster_kwargs = {
            "load_balancing_policy": WhiteListRoundRobinPolicy(["127.0.0.1"]),
            "speculative_execution_policy": "NoSpeculativeExecutionPolicy",
        }
        self._flowing = threading.Event()
        self.resume()
        self.callback(self.resume)
        threading.Thread(target=self._accept, daemon=True).start()

    def pause(self):
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self.enter_context(self._listener.accept()[0])
                server = self.enter_context(socket.create_connection(self._target))
                for ends in ((client, server), (server, client)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self._flowing.wait()
                sink.sendall(data)
