"""CAs with overlapping generations: a new generation is trusted long before it signs."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

CA_LIFETIME = timedelta(days=4 * 365)
LEAF_LIFETIME = timedelta(days=90)
# Certificates are backdated, to allow for clock skew.
_BACKDATE = timedelta(hours=1)


class Subject(NamedTuple):
    name: str
    # DNS names, IP addresses and URIs.
    aliases: tuple[str, ...] = ()
    usages: tuple[x509.ObjectIdentifier, ...] = (ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH)

    def alternative_names(self) -> x509.SubjectAlternativeName:
        return x509.SubjectAlternativeName(map(_general_name, self.aliases))


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        form = serialization.PrivateFormat.PKCS8
        return self.key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())

    def age(self, now: datetime) -> timedelta:
        return now - self.certificate.not_valid_before_utc - _BACKDATE

    def issue(self, subject: Subject, now: datetime, life: timedelta = LEAF_LIFETIME) -> "KeyPair":
        extensions = [subject.alternative_names(), x509.ExtendedKeyUsage(subject.usages)]
        return _sign(subject.name, self, now, min(now + life, self.certificate.not_valid_after_utc), extensions)

    def has_issued(self, pem: bytes) -> bool:
        try:
            x509.load_pem_x509_certificate(pem).verify_directly_issued_by(self.certificate)
        except (ValueError, InvalidSignature):
            return False
        return True

    def is_up_to_date(self, pem: bytes, subject: Subject, now: datetime) -> bool:
        """Whether this CA issued the certificate, for the subject's names, with a third of its lifetime left."""
        if not self.has_issued(pem):
            return False
        leaf = x509.load_pem_x509_certificate(pem)
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return names == subject.alternative_names() and leaf.not_valid_after_utc - now > LEAF_LIFETIME / 3


@dataclass(frozen=True)
class CertificateAuthority:
    """The generations of one CA, oldest first."""

    name: str
    generations: Sequence[KeyPair] = ()

    @classmethod
    def from_pem(cls, name: str, pem: bytes) -> "CertificateAuthority":
        pairs = []
        for both in re.findall(rb"-----BEGIN CERTIFICATE.*?END PRIVATE KEY-----", pem, re.DOTALL):
            key = serialization.load_pem_private_key(both, None)
            assert isinstance(key, ec.EllipticCurvePrivateKey)
            pairs.append(KeyPair(x509.load_pem_x509_certificate(both), key))
        return cls(name, pairs)

    @property
    def pem(self) -> bytes:
        return b"".join(each.certificate_pem + each.key_pem for each in self.generations)

    @property
    def bundle(self) -> bytes:
        """The trust bundle: the certificates of all generations."""
        return b"".join(each.certificate_pem for each in self.generations)

    @property
    def generation(self) -> int:
        newest = self.generations[-1].certificate.subject.rfc4514_string() if self.generations else "0"
        return int(newest.rpartition("-")[2])

    def renewed(self, now: datetime, rotate: bool = False) -> "CertificateAuthority":
        """Drops the expired generations, and adds one once the newest is halfway through its lifetime."""
        valid = [each for each in self.generations if each.certificate.not_valid_after_utc > now]
        if rotate or not valid or valid[-1].age(now) > CA_LIFETIME / 2:
            signing_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
            extensions = [x509.BasicConstraints(ca=True, path_length=0), signing_only]
            valid.append(_sign(f"perdure-{self.name}-{self.generation + 1}", None, now, now + CA_LIFETIME, extensions))
        return CertificateAuthority(self.name, valid)

    def signer(self, now: datetime, published: bytes, overlap: timedelta, last_issued: bytes = b"") -> KeyPair:
        """The newest generation that signs already, or is published and old enough for everyone to have loaded it."""
        trusted = [
            each
            for each in self.generations
            if each.has_issued(last_issued) or (each.certificate_pem in published and each.age(now) >= overlap)
        ]
        return trusted[-1] if trusted else self.generations[0]


def _sign(
    name: str, issuer: KeyPair | None, now: datetime, until: datetime, extensions: Sequence[x509.ExtensionType]
) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer_key = issuer.key if issuer else key
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _BACKDATE,
        not_valid_after=until,
    )
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    )
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return KeyPair(builder.sign(issuer_key, hashes.SHA256()), key)


def _general_name(alias: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(alias))
    except ValueError:
        return x509.UniformResourceIdentifier(alias) if "://" in alias else x509.DNSName(alias)
