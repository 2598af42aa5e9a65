"""Where steps may connect: the form of a URL, and no link-local address, where clouds hand out credentials."""

import socket
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any

from yarl import URL

# What a URL's own text keeps when it is percent-encoded.
URL_SYNTAX = "%/:?#[]@!$&'()*+,;="

REFUSED = tuple(
    ip_network(network)
    for network in (
        "169.254.0.0/16",
        "fe80::/10",
        # Metadata services that are not link-local: AWS's and Google's over IPv6, and Alibaba's.
        "fd00:ec2::/32",
        "fd20:ce::254",
        "100.100.100.200",
    )
)
_NAT64 = ip_network("64:ff9b::/96")


class RefusedAddress(Exception):
    """Not an OSError, so that the connector does not take it for a transient fault."""


def http_url(encoded: str) -> URL:
    """The URL exactly as it is written, since a signature may cover it. Raises ValueError."""
    url = URL(encoded, encoded=True)
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise ValueError(f"{encoded} is not an http or https URL")
    if {".", ".."} & set(url.raw_path.split("/")):
        raise ValueError(f"the path of {encoded} has a . or .. segment")
    return url


def is_refused(host: str) -> bool:
    address = ip_address(host)
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = ip_address(address.packed[-4:])
    return any(address in network for network in REFUSED)


def guarded_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Checks the very address that is about to be used, so no name and no later DNS answer gets around it."""
    family, kind, protocol, _, (host, *_) = address_info
    try:
        refused = is_refused(host)
    except ValueError:
        raise RefusedAddress(f"{host} is not an address in its usual form") from None
    if refused:
        raise RefusedAddress(f"{host} is a link-local or metadata address")
    return socket.socket(family, kind, protocol)
