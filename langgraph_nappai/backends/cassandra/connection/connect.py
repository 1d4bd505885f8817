"""Opening a session through cassio, without setting its process-wide one. All of this blocks."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import requests
from cassandra.cluster import ExecutionProfile, NoHostAvailable, Session
from cassandra.policies import HostDistance, LoadBalancingPolicy, RoundRobinPolicy
from cassio.config import get_session_and_keyspace

from langgraph_nappai.backends.cassandra.connection import cluster_args
from langgraph_nappai.backends.cassandra.connection.credential import CassandraCredential
from langgraph_nappai.core import private
from langgraph_nappai.core.errors import StorageError

_DEFAULT_PORT = 9042
_HTTP_TIMEOUT = 10


class _ClusterRecorder(RoundRobinPolicy):  # type: ignore[misc]
    """A policy that routes nothing. It learns of the `Cluster`, which cassio drops on an error."""

    cluster: Any = None

    def populate(self, cluster: Any, hosts: Any) -> None:
        if self.cluster is not None:  # cassio tries Astra a second time, with a new one
            self.cluster.shutdown()
        self.cluster = cluster.shutdown.__self__  # the driver passes a weak proxy

    def distance(self, host: Any) -> Any:
        return HostDistance.IGNORED


def connect(credential: CassandraCredential, options: dict[str, Any]) -> tuple[Session, str | None]:
    """A new session, and the keyspace that an Astra bundle names."""
    arguments, recorder = cluster_args.for_cluster(options), _ClusterRecorder()
    profiles = arguments["execution_profiles"]
    profiles["nappai_recorder"] = ExecutionProfile(load_balancing_policy=recorder)
    try:
        return _connect(credential, arguments)
    except NoHostAvailable:
        if recorder.cluster is None:
            raise
        found = {host.datacenter for host in recorder.cluster.metadata.all_hosts()} - {None}
        recorder.cluster.shutdown()
        wanted = {dc for one in profiles.values() for dc in _local_dcs(one.load_balancing_policy)}
        if found and wanted - found:
            raise StorageError(
                f"local_dc is {min(wanted - found)!r}, but the cluster's data centres are "
                f"{', '.join(map(repr, sorted(found)))}"
            ) from None
        raise


def disconnect(session: Session) -> None:
    session.cluster.shutdown()
    # The driver's I/O thread would end with the last connection, but for a timer that it never
    # stops. Stopping it is harmless to other sessions: the driver starts it whenever it is needed.
    if timer := private.driver_timer():
        session.cluster.connection_class.create_timer(0.001, timer.stop)


def _local_dcs(policy: Any) -> list[str]:
    """The data centres that a policy names, or the policies that it wraps."""
    children = [one for one in vars(policy).values() if isinstance(one, LoadBalancingPolicy)]
    own = getattr(policy, "local_dc", None)
    return [own] if own else [dc for child in children for dc in _local_dcs(child)]


def _connect(
    credential: CassandraCredential, arguments: dict[str, Any]
) -> tuple[Session, str | None]:
    for name in ("secure_connect_bundle", "ca_file", "cert_file", "key_file"):
        if (path := getattr(credential, name)) and not os.path.isfile(path):
            raise StorageError(f"{name} names no file")
    if credential._is_astra():
        return _connect_to_astra(credential, arguments)
    hosts = [
        (host, port or arguments.get("port", _DEFAULT_PORT)) for host, port in credential._hosts()
    ]
    arguments.setdefault("port", hosts[0][1])  # for the nodes that the driver discovers
    if credential.tls:
        arguments.setdefault("ssl_context", credential._ssl_context())
    if credential.server_name:
        arguments.setdefault("ssl_options", {"server_hostname": credential.server_name})
    return get_session_and_keyspace(
        contact_points=hosts,  # type: ignore[arg-type]
        username=credential.username,
        password=credential._secret(),
        cluster_kwargs=arguments,
    )


def _connect_to_astra(
    credential: CassandraCredential, arguments: dict[str, Any]
) -> tuple[Session, str | None]:
    with tempfile.TemporaryDirectory() as folder:
        bundle = credential.secure_connect_bundle
        if not bundle and not credential.init_string:
            bundle = Path(folder, "secure-connect-bundle.zip")
            bundle.write_bytes(_download_bundle(credential))
        return get_session_and_keyspace(
            secure_connect_bundle=os.fspath(bundle) if bundle else None,
            init_string=credential.init_string,
            token=credential._secret(),
            cluster_kwargs=arguments,
            cloud_kwargs={"use_default_tempdir": True},  # the bundle's folder may be read-only
        )


def _download_bundle(credential: CassandraCredential) -> bytes:
    """cassio's own download has no timeout or status check, and logs the signed address."""
    database = credential._database_id()
    try:
        answer = requests.post(
            credential.bundle_url_template.format(database_id=database),
            headers={"Authorization": f"Bearer {credential._secret()}"},
            timeout=_HTTP_TIMEOUT,
        )
        answer.raise_for_status()
        download = requests.get(answer.json()["downloadURL"], timeout=_HTTP_TIMEOUT)
        download.raise_for_status()
        return download.content
    except requests.HTTPError as error:
        status = error.response.status_code
        cause = f"HTTP {status}; check the token and the id" if status < 500 else f"HTTP {status}"
    except (ValueError, KeyError, TypeError):
        cause = "the answer holds no download address; check the token and the id"
    except requests.RequestException as error:
        cause = type(error).__name__
    raise StorageError(f"cannot download the bundle of Astra database {database}: {cause}")
