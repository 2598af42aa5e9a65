"""The listeners' TLS certificates. Each handshake reads their files, so a renewal needs no restart."""

import contextlib
import functools
import logging
import ssl
from collections.abc import Callable
from pathlib import Path

import grpc

from perdure_protocol.credentials import Pem, Tls
from perdure_protocol.errors import InvalidArgument
from perdure_server.settings import BadSettings

log = logging.getLogger(__name__)


def serving(folder: Path, client_ca: Path | None = None) -> Tls:
    return Tls(client_ca, folder / "tls.crt", folder / "tls.key")


def grpc_credentials(tls: Tls) -> grpc.ServerCredentials:
    """With a CA, every client must show a certificate from it. gRPC has no way to make that optional."""
    current = _read_validated(tls)

    def configure(pem: Pem) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(pem.key or b"", pem.certificate or b"")], pem.ca)

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        nonlocal current
        before = current
        with contextlib.suppress(InvalidArgument):
            current = tls.read()
        return None if current == before else configure(current)

    return grpc.dynamic_ssl_server_credentials(configure(current), fetch, bool(tls.ca_file))  # type: ignore[arg-type]


def https_context(tls: Tls, client_ca: Callable[[], str] | None = None) -> ssl.SSLContext:
    """With `client_ca`, every client must show a certificate from one of the CAs that it returns."""

    @functools.lru_cache(maxsize=1)
    def build(_: Pem, ca_bundle: str | None) -> ssl.SSLContext:
        return _context(tls, ca_bundle)

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        try:
            connection.context = build(tls.read(), client_ca() if client_ca else None)
        except (InvalidArgument, OSError) as error:
            log.warning("Cannot load the new certificate, so the first one is in use: %s", error)

    _read_validated(tls)
    first = _context(tls, "" if client_ca else None)
    first.sni_callback = choose
    return first


def _context(tls: Tls, ca_bundle: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.certificate_file or "", tls.key_file)
    if ca_bundle is not None:
        context.verify_mode = ssl.CERT_REQUIRED
    if ca_bundle:
        context.load_verify_locations(cadata=ca_bundle)
    return context


def _read_validated(tls: Tls) -> Pem:
    """Reads the files and validates them, because gRPC would report only that it cannot listen."""
    pem = tls.read()
    try:
        context = _context(tls, None)
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
    except ssl.SSLError as error:
        files = ", ".join(str(file) for file in (tls.certificate_file, tls.key_file, tls.ca_file) if file)
        raise BadSettings(f"{files} are not a PEM certificate with its key and CA: {error}") from None
    return pem
