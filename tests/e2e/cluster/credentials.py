"""A throwaway CA, with certificates for the servers, their administrator and the API server's aggregator."""

import base64
import ipaddress
import json
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_AUTHORITY = x509.Name.from_rfc4514_string("CN=perdure-lab")


class Credentials:
    def __init__(self, directory, server_addresses):
        self._directory = directory
        self._authority_key = ec.generate_private_key(ec.SECP256R1())
        signing_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        authority = x509.BasicConstraints(ca=True, path_length=0)
        ips = [x509.IPAddress(ipaddress.ip_address(ip)) for ip in server_addresses]
        addresses = x509.SubjectAlternativeName([*ips, x509.DNSName("kubernetes.default.svc")])
        self.ca, _ = self._issue("ca", "CN=perdure-lab", authority, signing_only, key=self._authority_key)
        self.server, self.server_key = self._issue("server", "CN=server", addresses)
        self.admin, self.admin_key = self._issue("admin", "CN=admin,O=system:masters")
        self.aggregator, self.aggregator_key = self._issue("aggregator", "CN=aggregator")

    def write_kubeconfig(self, path, url):
        def embed(file):
            return base64.b64encode(file.read_bytes()).decode()

        user = {"client-certificate-data": embed(self.admin), "client-key-data": embed(self.admin_key)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority-data": embed(self.ca)}}],
            "users": [{"name": "admin", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin", "namespace": "default"}}],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2))
        return path

    def _issue(self, name, subject, *extensions, key=None):
        key = key or ec.generate_private_key(ec.SECP256R1())
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=_AUTHORITY,
            subject_name=x509.Name.from_rfc4514_string(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),
            not_valid_after=now + timedelta(days=30),
        )
        # Python 3.13 refuses a chain without these.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._authority_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        pem = serialization.Encoding.PEM
        certificate_file, key_file = self._directory / f"{name}.crt", self._directory / f"{name}.key"
        certificate_file.write_bytes(builder.sign(self._authority_key, hashes.SHA256()).public_bytes(pem))
        key_file.touch(mode=0o600)
        key_file.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        )
        return certificate_file, key_file
