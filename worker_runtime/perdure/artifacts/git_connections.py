"""Connections for dulwich that refuse the addresses that other steps may not reach."""

import contextlib
import socket
from typing import Any

from dulwich.client import default_urllib3_manager
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, PoolManager, Timeout
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import NewConnectionError

from perdure.addresses import guarded_socket


def guarded_pool(url: str, timeout: float) -> PoolManager:
    """Its requests raise RefusedAddress, also after a redirect."""
    pool = default_urllib3_manager(None, base_url=url, timeout=timeout)
    assert isinstance(pool, PoolManager)
    pool.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return pool


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """urllib3 takes no socket factory."""
        try:
            *others, last = socket.getaddrinfo(self._dns_host, self.port, type=socket.SOCK_STREAM)
            for address_info in others:
                with contextlib.suppress(OSError):
                    return self._connect_to(address_info)
            return self._connect_to(last)
        except (OSError, UnicodeError) as error:
            raise NewConnectionError(self, f"{type(error).__name__}: {error}") from error

    def _connect_to(self, address_info: tuple[Any, ...]) -> socket.socket:
        connection = guarded_socket(address_info)
        try:
            for option in self.socket_options or ():
                connection.setsockopt(*option)
            connection.settimeout(Timeout.resolve_default_timeout(self.timeout))
            connection.connect(address_info[-1])
        except OSError:
            connection.close()
            raise
        return connection


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _TlsConnection
