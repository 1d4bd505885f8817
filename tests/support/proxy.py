"""A relay on loopback between one worker and the tests' server, which can hold traffic back."""

import contextlib
import dataclasses
import socket
import threading
import time

from cassandra.policies import WhiteListRoundRobinPolicy

_STATEMENTS = (0x0A, 0x0D)  # the opcodes of EXECUTE and BATCH
_OVERLOADED = (0x1001).to_bytes(4) + (4).to_bytes(2) + b"busy"


class Proxy(contextlib.ExitStack):
    def __init__(self, credential, address=("127.0.0.1", 0)):
        super().__init__()
        self.overloaded_until = 0
        self._target = credential._hosts()[0]
        self._listener = self._own(socket.create_server(address))
        self.port = port = self._listener.getsockname()[1]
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
                client = self._own(self._listener.accept()[0])
                server = self._own(socket.create_connection(self._target))
                for ends in ((client, server), (server, client)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _own(self, one):
        def shut():
            with contextlib.suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)

        self.callback(shut)
        return one

    def _relay(self, source, sink):
        """Frame by frame, so that it can answer a request as a server above its rate limit does."""
        with contextlib.suppress(OSError, ValueError), source.makefile("rb") as reader:
            while len(header := reader.read(9)) == 9:
                body = reader.read(int.from_bytes(header[5:]))
                self._flowing.wait()
                if header[4] in _STATEMENTS and time.monotonic() < self.overloaded_until:
                    start = b"\x84\0" + header[2:4] + b"\0"
                    source.sendall(start + len(_OVERLOADED).to_bytes(4) + _OVERLOADED)
                else:
                    sink.sendall(header + body)
