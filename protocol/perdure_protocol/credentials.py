"""TLS certificates and bearer tokens. They are reread from their files, which Kubernetes replaces on renewal."""

import contextlib
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from perdure_protocol.errors import InvalidArgument

# Hosts dial each other by IP address, so the certificate that they share has this name instead.
PEER_NAME = "perdure-peer"

ChannelOptions = Sequence[tuple[str, Any]]


class Pem(NamedTuple):
    ca: bytes | None
    key: bytes | None
    certificate: bytes | None


@dataclass(frozen=True)
class Tls:
    # The CAs to trust. For a client, None means the public CAs.
    ca_file: Path | None = None
    certificate_file: Path | None = None
    key_file: Path | None = None
    # The name to expect in the server's certificate, if not the one that is dialled.
    server_name: str | None = None

    def __post_init__(self) -> None:
        if bool(self.certificate_file) != bool(self.key_file):
            raise InvalidArgument("A certificate needs its key, and a key its certificate.")

    @classmethod
    def in_folder(cls, folder: Path, server_name: str | None = None) -> "Tls":
        """The files of a mounted Kubernetes TLS Secret."""
        return cls(folder / "ca.crt", folder / "tls.crt", folder / "tls.key", server_name)

    @property
    def files(self) -> str:
        return ", ".join(str(file) for file in (self.certificate_file, self.key_file, self.ca_file) if file)

    def read(self) -> Pem:
        files = (self.ca_file, self.key_file, self.certificate_file)
        return Pem(*(read_secret(file) if file else None for file in files))


@dataclass(frozen=True)
class Credentials:
    """How a client connects. A token is never sent in the clear: it turns TLS on."""

    tls: Tls | None = None
    token: str = field(default="", repr=False)
    token_file: Path | None = None

    def __post_init__(self) -> None:
        if self.tls is None and (self.token or self.token_file):
            object.__setattr__(self, "tls", Tls())

    @classmethod
    def from_environment(cls) -> "Credentials":
        def file(name: str) -> Path | None:
            return Path(path) if (path := os.environ.get(f"PERDURE_{name}_FILE")) else None

        tls = Tls(file("CA"), file("CERT"), file("KEY"), os.environ.get("PERDURE_SERVER_NAME") or None)
        return cls(None if tls == Tls() else tls, os.environ.get("PERDURE_TOKEN", ""), file("TOKEN"))

    def read_token(self) -> bytes:
        return (read_secret(self.token_file) if self.token_file and not self.token else self.token.encode()).strip()


class ClientTls:
    """Gives each new connection the current certificates. While they cannot be loaded, the last ones stay in use."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._pem = tls.read()
        try:
            self._context = self._load()
        except OSError as error:
            raise InvalidArgument(f"{tls.files} are not a PEM certificate with its key and CA: {error}") from None

    def context(self) -> ssl.SSLContext:
        with contextlib.suppress(InvalidArgument, OSError):
            if (pem := self._tls.read()) != self._pem:
                self._context, self._pem = self._load(), pem
        return self._context

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        if self._tls.ca_file:
            context.load_verify_locations(self._tls.ca_file)
        else:
            context.load_default_certs()
        if self._tls.certificate_file:
            # Without a password, OpenSSL would ask for one on the terminal if the key is encrypted.
            context.load_cert_chain(self._tls.certificate_file, self._tls.key_file, password="")
        return context


class Dialer:
    """Creates grpcio's channels. A channel never reloads its certificates, so replace it when `reload` returns True."""

    def __init__(self, tls: Tls | None, options: ChannelOptions) -> None:
        self._tls = tls
        self._pem = tls.read() if tls else None
        self._options = [*options]
        if tls and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))

    def reload(self) -> bool:
        """Rereads the certificates, and returns whether they changed. If that fails, the old ones stay in use."""
        before = self._pem
        try:
            self._pem = self._tls.read() if self._tls else None
        except InvalidArgument:
            return False
        return self._pem != before

    def channel(self, address: str) -> grpc.aio.Channel:
        if self._pem is None:
            return grpc.aio.insecure_channel(address, self._options)
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*self._pem), self._options)

    def blocking_channel(self, address: str) -> grpc.Channel:
        if self._pem is None:
            return grpc.insecure_channel(address, self._options)
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(*self._pem), self._options)


def read_secret(file: Path) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"Cannot read {file}: {error.strerror}.") from None
