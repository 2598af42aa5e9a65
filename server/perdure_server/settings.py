"""How one server process is set up."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from perdure_protocol.names import DEFAULT_ADDRESS

ROLES = ("frontend", "history", "matching")


class BadSettings(Exception):
    """The message is for the person who started the server."""


@dataclass(frozen=True)
class Settings:
    """With neither `data_dir` nor `etcd`, the store is in memory. Port 0 picks a free one."""

    listen: str = DEFAULT_ADDRESS
    data_dir: Path | None = None
    etcd: tuple[str, ...] = ()
    kubeconfig: Path | None = None
    roles: tuple[str, ...] = ROLES
    # Where other hosts on the same etcd reach this one's History and Matching.
    peer_listen: str = "127.0.0.1:0"
    allow_unauthenticated: bool = False

    def __post_init__(self) -> None:
        if self.data_dir and self.etcd:
            raise BadSettings("Give --data-dir or --etcd, not both.")
        if set(self.roles) != set(ROLES) and not self.etcd:
            raise BadSettings("Roles in separate processes find each other through etcd: give --etcd.")
        if self.kubeconfig and "frontend" not in self.roles:
            raise BadSettings("The operator is part of the frontend role, so --kubeconfig needs that role.")
        for address in (self.listen, self.peer_listen):
            if not _is_loopback(host_of(address)) and not self.allow_unauthenticated:
                raise BadSettings(
                    f"{address} is not a loopback address, and anyone who can reach it could run and read workflows. "
                    "If the network is trusted, give --allow-unauthenticated."
                )
        if host_of(self.peer_listen) in ("0.0.0.0", "[::]"):
            raise BadSettings("Other hosts dial --peer-listen, so it must be this machine's own address.")


def host_of(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65_535:
        raise BadSettings(f"{address!r} is not HOST:PORT.")
    return host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
