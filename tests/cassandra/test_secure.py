"""Passwords, roles, TLS and the way to Astra, on a node that demands them."""

import contextlib
import http.server
import io
import json
import logging
import ssl
import threading
import uuid
import zipfile

import pytest
from cassio.config.bundle_management import bundle_path_to_init_string
from langgraph.store.base import PutOp

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCheckpointer,
    CassandraCredential,
    CassandraStore,
    StorageError,
)
from tests.cassandra.test_connection import round_trip
from tests.support.certificates import SERVER_NAME
from tests.support.embeddings import index
from tests.support.graphs import echo_graph, said, say
from tests.support.server import create_keyspace, session_of

TOKEN = "AstraCS:hunter2"
DATABASE = uuid.uuid4()


@pytest.fixture(scope="module")
def node(launcher):
    with launcher(secure=True) as servers, session_of(servers.credential()) as admin:
        create_keyspace(admin, "ks")
        for role, password in [("app", "hunter2"), ('"token"', TOKEN)]:
            admin.execute(f"CREATE ROLE {role} WITH LOGIN = true AND PASSWORD = %s", [password])
        admin.execute('GRANT ALL ON KEYSPACE ks TO "token"')
        for right in ("SELECT", "MODIFY"):
            admin.execute(f"GRANT {right} ON KEYSPACE ks TO app")
        servers.admin = admin
        yield servers


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert not [r for r in caplog.get_records("call") if "hunter2" in r.getMessage()]


def attempt(credential, keyspace="ks"):
    with CassandraChatMemory(credential, keyspace) as memory:
        return round_trip(memory)


@pytest.mark.parametrize(
    "change",
    [{}, {"server_name": SERVER_NAME}, {"ca_file": None, "verify": "false"}],
    ids=["address", "name", "unverified"],
)
def test_mutual_tls(node, change):
    assert attempt(node.credential(**change)) == ["hi"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"username": "app", "password": "hunter2!"}, "authentication failed for role 'app'"),
        ({"username": None, "password": None}, "authentication failed"),
        ({"ca_file": None}, "CERTIFICATE_VERIFY_FAILED"),
        ({"server_name": "other.test"}, "CERTIFICATE_VERIFY_FAILED"),
        ({"cert_file": None, "key_file": None}, "cannot connect"),
        ({"ca_file": "absent.crt"}, "ca_file names no file"),
    ],
)
def test_each_mistake_gives_one_clear_error(node, change, reason):
    with pytest.raises(StorageError, match=reason) as refusal:
        attempt(node.credential(**change))
    assert "hunter2" not in str(refusal.value)


def test_a_role_with_select_and_modify_works_once_the_tables_exist(node, caplog):
    credential = node.credential(username="app", password=None, token="hunter2")
    with CassandraChatMemory(credential, "ks", "made_by_dba") as memory:
        with pytest.raises(StorageError, match=r"may not create it[^$]*CREATE TABLE"):
            round_trip(memory)
        for statement in memory.schema_cql().split("\n\n"):
            node.admin.execute(statement)
        assert round_trip(memory) == ["hi"]
    assert "role='app' action=write table=ks.made_by_dba session='s'" in caplog.text


@contextlib.contextmanager
def serving(answer, context=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            status, body = answer(self)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = respond  # noqa: N815

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def bundle(node):
    """A secure bundle whose metadata service points at the node."""
    host_id = node.admin.execute("SELECT host_id FROM system.local").one().host_id
    contact = {
        "local_dc": "datacenter1",
        "sni_proxy_address": f"127.0.0.1:{node.port}",
        "contact_points": [str(host_id)],
    }
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(node.folder / "server.pem")
    with serving(lambda _: (200, {"contact_info": contact}), context) as port:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            config = {"host": "127.0.0.1", "port": port, "keyspace": "ks"}
            archive.writestr("config.json", json.dumps(config))
            for inside, file in {
                "ca.crt": "ca.crt",
                "cert": "client.crt",
                "key": "client.key",
            }.items():
                archive.write(node.folder / file, inside)
        yield content.getvalue()


@pytest.fixture
def astra(bundle):
    """Makes credentials that ask a local stand-in for Astra's API."""

    def answer(request):
        if request.path.startswith("/signed"):
            return 200, bundle
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"errors": [{"message": "JWT not valid"}]}
        if request.path != f"/{DATABASE}":
            return 502, b"<html>"
        return 200, {"downloadURL": f"http://127.0.0.1:{port}/signed"}

    with serving(answer) as port:
        template = f"http://127.0.0.1:{port}/{{database_id}}"
        yield lambda id=DATABASE, token=TOKEN: CassandraCredential(
            id, token=token, bundle_url_template=template
        )


def test_astra_by_id_and_token_with_the_bundles_keyspace(astra):
    with CassandraChatMemory(astra()) as memory:
        memory("big").add_messages([("user", "x" * 4_194_000), *[("ai", "y" * 9000)] * 300])
        assert len(memory("big").messages) == 301


def test_the_checkpointer_keeps_within_astras_limits(astra):
    with CassandraCheckpointer(astra()) as saver, CassandraCheckpointer(astra()) as other:
        say(echo_graph(saver), "x" * 12_000_000)
        say(echo_graph(saver), "ask")
        saver.save(b"y" * 12_000_000, "k", thread_id="t").raise_for_status()
        [waiting] = other.list_threads(status="interrupted")
        with other.lock("t") as now:
            assert now == waiting
            other.prune(["t"])
        assert list(map(len, said(echo_graph(other)))) == [12_000_000, 12_000_004, 3]
        assert len(other.load("k", thread_id="t").state) == 12_000_000
        other.delete_thread("t")
        assert saver.list_threads() == []


def test_the_store_keeps_within_astras_limits(astra):
    with CassandraStore(astra(), index=index()) as store:
        ops = [PutOp(("n",), str(number), {"text": "a" * 5000}) for number in range(200)]
        store.batch([*ops, PutOp(("n",), "large", {"file": "x" * 12_000_000})])
        assert len(store.search(("n",), query="a", limit=300)) == 201
        store.delete_namespace(("n",))
        assert store.list_namespaces() == []


def test_astra_by_bundle_on_disk_or_init_string(bundle, tmp_path):
    path = tmp_path / "bundle.zip"
    path.write_bytes(bundle)
    assert attempt(CassandraCredential(secure_connect_bundle=path, token=TOKEN)) == ["hi"]
    one_line = bundle_path_to_init_string(str(path), token=TOKEN)
    assert attempt(CassandraCredential(init_string=one_line)) == ["hi"]
    with pytest.raises(StorageError, match="authentication failed"):
        attempt(CassandraCredential(secure_connect_bundle=path, token="hunter2"))


def test_astras_api_errors_are_explained(astra):
    with pytest.raises(StorageError, match="HTTP 401; check the token"):
        attempt(astra(token="hunter2"))
    with pytest.raises(StorageError, match="HTTP 502"):
        attempt(astra(id=uuid.uuid4()))
