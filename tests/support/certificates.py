"""A throwaway certificate authority, with one certificate for the servers and one for a client."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

SERVER_NAME = "cassandra.test"


def write_certificates(folder):
    """Write ca.crt, and NAME.crt, NAME.key and NAME.pem (both) for `server` and `client`."""
    ca_key = rsa.generate_private_key(65537, 2048)
    addresses = [x509.IPAddress(ipaddress.ip_address(f"127.0.0.{n}")) for n in (1, 2, 3)]
    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    for name in ("ca", "server", "client"):
        key = ca_key if name == "ca" else rsa.generate_private_key(65537, 2048)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime.now(UTC) - timedelta(days=1),
            not_valid_after=datetime.now(UTC) + timedelta(days=30),
        )
        names = x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME), *addresses])
        for extension, critical in [
            (x509.BasicConstraints(name == "ca", None), True),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False),
            (signs_certificates, True) if name == "ca" else (names, False),
        ]:
            builder = builder.add_extension(extension, critical)
        pem = serialization.Encoding.PEM
        public = builder.sign(ca_key, hashes.SHA256()).public_bytes(pem)
        private = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        for suffix, content in {"crt": public, "key": private, "pem": private + public}.items():
            (folder / f"{name}.{suffix}").write_bytes(content)
