"""Real Apache Cassandra nodes on loopback and free ports.

`python -m tests.support.server` keeps one up for trying the examples. NAPPAI_CASSANDRA names
another release to run, such as 4.1.10, and NAPPAI_JAVA the `java` program to run it with.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from langgraph_nappai import CassandraCredential
from langgraph_nappai.backends.cassandra.connection.connect import connect, disconnect
from tests.support.certificates import write_certificates

VERSION = os.environ.get("NAPPAI_CASSANDRA", "5.0.9")
JAVA = os.environ.get("NAPPAI_JAVA", "java")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "langgraph-nappai")
JARS = CACHE / f"cassandra-{VERSION}"
HOW_TO_GET_ONE = "no Cassandra: install Maven and Java 17, or set CASSANDRA_CONTACT_POINTS"

_SINCE_5 = ("crypto_provider", "column_value_size_fail_threshold")
_POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>local</groupId><artifactId>cassandra-for-tests</artifactId><version>1</version>
<dependencies><dependency><groupId>org.apache.cassandra</groupId>
<artifactId>cassandra-all</artifactId><version>{VERSION}</version></dependency></dependencies>
</project>"""
_LOGBACK = """<configuration><appender name="out" class="ch.qos.logback.core.ConsoleAppender">
<encoder><pattern>%d %level %msg%n</pattern></encoder></appender>
<root level="INFO"><appender-ref ref="out"/></root></configuration>"""
_EXPORTS = """java.base/jdk.internal.misc java.base/jdk.internal.ref java.base/sun.nio.ch
    java.management.rmi/com.sun.jmx.remote.internal.rmi java.rmi/sun.rmi.registry
    java.rmi/sun.rmi.server java.sql/java.sql jdk.unsupported/sun.misc"""
_OPENS = """java.lang java.lang.module java.lang.reflect java.io java.nio java.util
    java.util.concurrent java.util.concurrent.atomic sun.nio.ch jdk.internal.loader
    jdk.internal.ref jdk.internal.reflect jdk.internal.math jdk.internal.module
    jdk.internal.util.jar"""


def can_launch():
    return bool(shutil.which(JAVA) and (JARS.exists() or shutil.which("mvn")))


def fetch_jars():
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "fetch.lock"):  # each pytest-xdist process starts a node
        if JARS.exists():
            return
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            Path(folder, "pom.xml").write_text(_POM)
            goal = ["dependency:copy-dependencies", "-DoutputDirectory=jars"]
            subprocess.run(["mvn", "--batch-mode", "--quiet", *goal], cwd=folder, check=True)
            Path(folder, "jars").rename(JARS)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def session_of(credential):
    session, _ = connect(credential, {"request_timeout": 60})
    try:
        yield session
    finally:
        disconnect(session)


def create_keyspace(session, name, replicas=1):
    replication = {"class": "SimpleStrategy", "replication_factor": replicas}
    session.execute(f"CREATE KEYSPACE IF NOT EXISTS {name} WITH replication = {replication}")


class Loopback:
    def address(self, node):
        return f"127.0.0.{node}"

    def beside(self, node):
        """What to put before a command so that it runs on this node's part of the network."""
        return []


class Servers:
    """`secure` demands a password and mutual TLS. `durable` nodes lose nothing when killed.

    `settings` are further entries of each node's cassandra.yaml.
    """

    def __init__(self, nodes=1, secure=False, durable=False, settings=None, network=None):
        self.nodes, self.secure, self.durable = nodes, secure, durable
        self.settings = settings or {}
        self.network = network or Loopback()
        self.port, self._gossip_port = free_port(), free_port()
        self._processes = {}

    def __enter__(self):
        fetch_jars()
        self.folder = Path(tempfile.mkdtemp(prefix="nappai-cassandra-"))
        (self.folder / "logback.xml").write_text(_LOGBACK)
        if self.secure:
            write_certificates(self.folder)
        try:
            for node in range(1, self.nodes + 1):
                self.start(node)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in list(self._processes):
            self.kill(node)
        shutil.rmtree(self.folder)

    def credential(self, **overrides):
        given = {"contact_points": [self._contact_point(n + 1) for n in range(self.nodes)]}
        if self.secure:
            given |= {
                "username": "cassandra",
                "password": "cassandra",
                "ca_file": self.folder / "ca.crt",
                "cert_file": self.folder / "client.crt",
                "key_file": self.folder / "client.key",
            }
        return CassandraCredential(**(given | overrides))

    def start(self, node):
        home = self.folder / f"node{node}"
        home.mkdir(exist_ok=True)
        (home / "cassandra.yaml").write_text(json.dumps(self._settings(node)))
        command = [*self.network.beside(node), *self._command(home)]
        with (home / "log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=home)
        self._processes[node] = process
        credential = self.credential(contact_points=self._contact_point(node))
        deadline = time.monotonic() + 180
        logging.disable(logging.ERROR)  # the driver reports each try
        try:
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(Exception), session_of(credential):
                    return
                time.sleep(0.3)
        finally:
            logging.disable(logging.NOTSET)
        raise RuntimeError(f"node {node} did not start:\n{(home / 'log').read_text()[-3000:]}")

    def kill(self, node):
        process = self._processes.pop(node)
        process.kill()
        process.wait()

    def freeze(self, node):
        self._processes[node].send_signal(signal.SIGSTOP)

    def thaw(self, node):
        self._processes[node].send_signal(signal.SIGCONT)

    def _contact_point(self, node):
        return f"{self.network.address(node)}:{self.port}"

    def _settings(self, node):
        seeds = [{"seeds": f"{self.network.address(1)}:{self._gossip_port}"}]
        settings = {
            "cluster_name": "nappai",
            "num_tokens": 1,
            "initial_token": str(2**64 // self.nodes * (node - 1) - 2**63 + 1),
            "auto_bootstrap": False,
            "auto_snapshot": False,
            "partitioner": "org.apache.cassandra.dht.Murmur3Partitioner",
            "endpoint_snitch": "SimpleSnitch",
            "seed_provider": [
                {
                    "class_name": "org.apache.cassandra.locator.SimpleSeedProvider",
                    "parameters": seeds,
                }
            ],
            "listen_address": self.network.address(node),
            "rpc_address": self.network.address(node),
            "storage_port": self._gossip_port,
            "native_transport_port": self.port,
            "crypto_provider": [{"class_name": "org.apache.cassandra.security.JREProvider"}],
            "commitlog_sync": "batch" if self.durable else "periodic",
        }
        if not self.durable:
            settings["commitlog_sync_period"] = "10000ms"
        if self.secure:
            settings |= {
                "authenticator": "PasswordAuthenticator",
                "authorizer": "CassandraAuthorizer",
                "role_manager": "CassandraRoleManager",
                # Astra DB's documented limits, as far as Cassandra has a guardrail for them.
                "column_value_size_fail_threshold": "5000000B",
                "batch_size_fail_threshold": "640KiB",
                "partition_keys_in_select_fail_threshold": 20,
                "in_select_cartesian_product_fail_threshold": 25,
                "write_consistency_levels_disallowed": ["ANY", "ONE", "LOCAL_ONE"],
                "client_encryption_options": {
                    "enabled": True,
                    "optional": False,
                    "require_client_auth": True,
                    "keystore": str(self.folder / "server.pem"),
                    "truststore": str(self.folder / "ca.crt"),
                    "ssl_context_factory": {
                        "class_name": "org.apache.cassandra.security.PEMBasedSslContextFactory"
                    },
                },
            }
        unknown = _SINCE_5 if VERSION.startswith("4.") else ()
        return {
            name: one for name, one in (settings | self.settings).items() if name not in unknown
        }

    def _command(self, home):
        properties = {
            "cassandra-foreground": "yes",
            "cassandra.config": (home / "cassandra.yaml").as_uri(),
            "cassandra.storagedir": home,
            # A node that takes clients before it sees its peers tells them that all are down.
            "cassandra.skip_wait_for_gossip_to_settle": 0 if self.nodes == 1 else -1,
            "cassandra.ring_delay_ms": 1000,
            "cassandra.superuser_setup_delay_ms": 0,
            "cassandra.system_auth.default_rf": self.nodes,
            "logback.configurationFile": self.folder / "logback.xml",
            "jdk.attach.allowAttachSelf": "true",
            "io.netty.tryReflectionSetAccessible": "true",
        }
        if not self.durable:
            properties["cassandra.unsafesystem"] = "true"
            properties["cassandra.test.flush_local_schema_changes"] = "false"
        opened = [f"java.base/{package}" for package in _OPENS.split()]
        opened.append("jdk.management/com.sun.management.internal")
        return [
            JAVA,
            "-Xmx2g" if self.nodes == 1 else "-Xmx1g",
            "-XX:+UseParallelGC",
            # Three optimizing compilers at once would take the cores from everything else.
            *(["-XX:TieredStopAtLevel=1"] if self.nodes > 1 else []),
            f"-javaagent:{next(JARS.glob('jamm-*.jar'))}",
            *(f"-D{name}={value}" for name, value in properties.items()),
            *(f"--add-exports={package}=ALL-UNNAMED" for package in _EXPORTS.split()),
            *(f"--add-opens={package}=ALL-UNNAMED" for package in opened),
            *["-cp", f"{JARS}/*", "org.apache.cassandra.service.CassandraDaemon"],
        ]


@contextlib.contextmanager
def any_server():
    """The credential of the user's own server or, without one, of a node started for this."""
    if os.environ.get("CASSANDRA_CONTACT_POINTS", "").strip():
        yield CassandraCredential.from_env()
    else:
        with Servers() as servers:
            yield servers.credential()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Servers() as servers, contextlib.suppress(KeyboardInterrupt):
        with session_of(servers.credential()) as session:
            create_keyspace(session, "demo")
        print("Cassandra is up until you press Ctrl-C. In another shell:")
        print(f"export CASSANDRA_CONTACT_POINTS=127.0.0.1:{servers.port} CASSANDRA_KEYSPACE=demo")
        sys.stdout.flush()
        signal.pause()
