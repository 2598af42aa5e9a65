"""Addresses to listen on and to dial, in IPv4 or IPv6."""

import re
import socket
from urllib.parse import urlsplit

from perdure_protocol.errors import InvalidArgument

_DNS_SCHEME = re.compile(r"^dns:(///|(?![0-9]+$))")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_target(address: str) -> list[tuple[str, int]]:
    """Reads gRPC's forms: `HOST:PORT`, `dns:///HOST:PORT` and `ipv4:IP:PORT,IP:PORT`. The port defaults to 443."""
    scheme, _, listed = address.partition(":")
    targets = []
    for each in listed.split(",") if scheme in ("ipv4", "ipv6") else [_DNS_SCHEME.sub("", address)]:
        try:
            parts = urlsplit(f"//{each}")
            port = parts.port
        except ValueError:
            parts = None
        if parts is None or not parts.hostname or parts.netloc != each or "@" in each:
            raise InvalidArgument(f"The address {address!r} is not of the form HOST:PORT.")
        targets.append((parts.hostname, 443 if port is None else port))
    return targets


def listening_socket(host: str, port: int) -> socket.socket:
    """Like gRPC, treats `::` as every address of both families, or of IPv4 on a machine without IPv6."""
    if host != "::":
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("0.0.0.0", port))
