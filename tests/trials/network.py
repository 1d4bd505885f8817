"""Where nodes and workers run: two network namespaces with one link between them."""

import contextlib
import ctypes
import os
import subprocess
import uuid

from tests.support.server import Loopback

_CLONE_NEWNET = 0x40000000


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Namespaces:
    """Node 3 is on the far side. The calling thread, and all else that it starts, is near."""

    def __init__(self, cleanup):
        self._near, self._far = (f"nappai-{uuid.uuid4().hex[:8]}" for _ in range(2))
        for name in (self._near, self._far):
            _ip(f"netns add {name}")
            cleanup.callback(_ip, f"netns delete {name}")
            _ip(f"-n {name} link set lo up")
        _ip(f"-n {self._near} link add wire type veth peer name wire netns {self._far}")
        for node in (1, 2, 3):
            _ip(f"-n {self._side(node)} address add {self.address(node)}/24 dev wire")
            _ip(f"-n {self._side(node)} link set wire up")
        with open(f"/run/netns/{self._near}") as near:
            home = cleanup.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115
            _join(near)
        cleanup.callback(_join, home)

    def address(self, node):
        return f"192.0.2.{node}"

    def beside(self, node):
        return ["ip", "netns", "exec", self._side(node)]

    @contextlib.contextmanager
    def split(self):
        _ip(f"-n {self._far} link set wire down")
        try:
            yield
        finally:
            _ip(f"-n {self._far} link set wire up")

    def _side(self, node):
        return self._far if node == 3 else self._near


@contextlib.contextmanager
def best_network():
    """Namespaces where they can be made, which takes Linux, iproute2 and root; else loopback."""
    with contextlib.ExitStack() as cleanup:
        try:
            network = Namespaces(cleanup)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"no network namespaces: {getattr(error, 'stderr', error)}")
            network = Loopback()
        yield network
