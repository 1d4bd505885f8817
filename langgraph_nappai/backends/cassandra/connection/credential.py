"""Where a database is and how to log in to it."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self
from uuid import UUID

from langgraph_nappai.core import inputs

Host = tuple[str, int | None]
FilePath = str | os.PathLike[str]

_CASSANDRA_VARIABLES = {
    "CASSANDRA_CONTACT_POINTS": "contact_points",
    "CASSANDRA_USERNAME": "username",
    "CASSANDRA_PASSWORD": "password",
    "CASSANDRA_KEYSPACE": "keyspace",
}
_ASTRA_VARIABLES = {
    "ASTRA_DB_DATABASE_ID": "contact_points",
    "ASTRA_DB_ID": "contact_points",
    "ASTRA_DB_APPLICATION_TOKEN": "token",
    "ASTRA_DB_SECURE_BUNDLE_PATH": "secure_connect_bundle",
    "ASTRA_DB_INIT_STRING": "init_string",
    "ASTRA_DB_KEYSPACE": "keyspace",
}
_ASTRA_API = "https://api.astra.datastax.com/v2/databases/{database_id}/secureBundleURL"
_HOST_NAME = re.compile(r"[\w.:%-]+")


@dataclass(frozen=True)
class CassandraCredential:
    """Where a Cassandra cluster or an Astra database is, and how to log in to it.

    Args:
        contact_points: Hosts, as a list or separated by commas, each with or without a port;
            or the UUID of an Astra database.
        username: The role, for hosts.
        password: Its password.
        token: Astra's application token. For hosts it stands in for `password`.
        keyspace: Used where a class is given no keyspace of its own.
        secure_connect_bundle: Astra's bundle on disk, which is then not downloaded.
        init_string: cassio's one-line form of a bundle.
        bundle_url_template: Where to ask for the bundle of `{database_id}`.
        tls: Encrypt the connection to hosts. Any of the next four turns this on too.
        ca_file: The authority that signed the servers' certificates, if not a public one.
        cert_file: The client's certificate.
        key_file: Its private key, unless `cert_file` holds that too.
        server_name: The name in the servers' certificates, if they do not list IP addresses.
        verify: False accepts any certificate.
    """

    contact_points: str | UUID | Sequence[str | tuple[str, int]] | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    _: KW_ONLY
    keyspace: str | None = None
    secure_connect_bundle: FilePath | None = None
    init_string: str | None = field(default=None, repr=False)
    bundle_url_template: str = field(default=_ASTRA_API, repr=False)
    tls: bool = False
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    server_name: str | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.username, int) and not (self.password or self.token):
            raise ValueError("the second argument is the username; write a port as 'host:9042'")
        for name, value in list(vars(self).items()):
            if name in ("tls", "verify"):
                value = name == "verify" if inputs.is_blank(value) else inputs.flag(value, name)
            elif name == "password":  # spaces may be part of it
                value = None if value in (None, "") else str(value)
            elif isinstance(value, str):
                value = value.strip() or None
            object.__setattr__(self, name, value)
        if self.ca_file or self.cert_file or self.key_file or self.server_name:
            object.__setattr__(self, "tls", True)
        if self._is_astra():
            if not (self._secret() or self.init_string):
                raise ValueError("Astra DB needs a token")
            return
        self._hosts()
        if (self.username is None) != (self._secret() is None):
            raise ValueError("hosts need both a username and a password (or token), or neither")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """Read cassio's variables: `CASSANDRA_*` if it has contact points, else `ASTRA_DB_*`."""
        found = {name: value for name, value in os.environ.items() if value.strip()}
        names = _CASSANDRA_VARIABLES if "CASSANDRA_CONTACT_POINTS" in found else _ASTRA_VARIABLES
        given: dict[str, Any] = {
            argument: found[name] for name, argument in names.items() if name in found
        }
        if not given:
            raise ValueError(
                "set CASSANDRA_CONTACT_POINTS, or ASTRA_DB_ID and ASTRA_DB_APPLICATION_TOKEN"
            )
        return cls(**(given | overrides))

    def _secret(self) -> str | None:
        return (self.token or self.password) if self._is_astra() else (self.password or self.token)

    def _is_astra(self) -> bool:
        return bool(self.secure_connect_bundle or self.init_string or self._database_id())

    def _database_id(self) -> UUID | None:
        points = self._points()
        try:
            return UUID(points[0]) if len(points) == 1 else None
        except ValueError:
            return None

    def _points(self) -> list[str]:
        given = self.contact_points
        items = [given or ""] if isinstance(given, str | UUID | None) else given
        texts = [f"[{i[0]}]:{i[1]}" if isinstance(i, tuple | list) else str(i) for i in items]
        return re.findall(r"[^\s,;]+", re.sub(r"\s+:\s*(?=\d)|(?<=[^:]):\s+", ":", ",".join(texts)))

    def _hosts(self) -> list[Host]:
        if not self._points():
            raise ValueError("contact_points must name a host or an Astra database")
        return [_parse_host(point, index) for index, point in enumerate(self._points(), 1)]

    def _ssl_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file)
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def _parse_host(point: str, number: int) -> Host:
    if bracketed := re.fullmatch(r"\[(.+)\](?::(.*))?", point):
        host, port = bracketed.groups()
    elif point.count(":") == 1:
        host, port = point.split(":")
    else:
        host, port = point, None
    valid_port = port is None or (port.isdecimal() and 0 < int(port) < 65536)
    if not (valid_port and _HOST_NAME.fullmatch(host)) or host.startswith("AstraCS"):
        # Not echoed: a token or a URL with a password may have been pasted here.
        raise ValueError(
            f"contact point {number} is not a host, host:port, [IPv6]:port or Astra database UUID"
        )
    return host, None if port is None else int(port)
