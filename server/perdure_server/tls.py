"""The listeners' TLS certificates. Each handshake reads their files, so a renewal needs no restart."""

import logging
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path

from perdure_protocol.credentials import Tls, new_context
from perdure_protocol.errors import InvalidArgument
from perdure_server.settings import BadSettings

log = logging.getLogger(__name__)


def serving(folder: Path, client_ca: Path | None = None) -> Tls:
    return Tls(client_ca, folder / "tls.crt", folder / "tls.key")


def server_context(
    tls: Tls, client_ca: Callable[[], str] | None = None, protocols: Sequence[str] = ()
) -> ssl.SSLContext:
    """With `client_ca` or a CA file, every client must show a certificate from one of those CAs."""
    loaded_from = (tls.read(), "" if client_ca else None)
    try:
        first = current = _context(tls, loaded_from[1], protocols)
    except ssl.SSLError as error:
        raise BadSettings(f"{tls.files} are not a PEM certificate with its key and CA: {error}") from None

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal current, loaded_from
        try:
            sources = (tls.read(), client_ca() if client_ca else None)
            if sources != loaded_from:
                current, loaded_from = _context(tls, sources[1], protocols), sources
        except (InvalidArgument, OSError) as error:
            log.warning("Cannot load the new certificate, so the last one is in use: %s", error)
        connection.context = current

    first.sni_callback = choose
    return first


def _context(tls: Tls, ca_bundle: str | None, protocols: Sequence[str]) -> ssl.SSLContext:
    context = new_context(ssl.PROTOCOL_TLS_SERVER, tls)
    context.set_alpn_protocols(protocols)
    if ca_bundle is not None or tls.ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        # A resumed session would skip the check of its certificate, whose CA may have been withdrawn since.
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET
    if ca_bundle:
        context.load_verify_locations(cadata=ca_bundle)
    return context
