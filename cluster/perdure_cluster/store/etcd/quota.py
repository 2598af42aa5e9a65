"""Reads etcd's quota from its /metrics page, the only place that shows it before etcd 3.6."""

import asyncio
import contextlib
import http.client
import re
from collections.abc import Sequence

from perdure_protocol.credentials import Tls, client_context

_QUOTA = re.compile(rb"(?m)^etcd_server_quota_backend_bytes ([0-9.e+]+)$")
_TIMEOUT_SECONDS = 2


async def read_quota(addresses: Sequence[str], tls: Tls | None) -> int | None:
    """The smallest quota among the members that answer."""
    quotas = await asyncio.gather(*(asyncio.to_thread(_read_member_quota, address, tls) for address in addresses))
    return min(filter(None, quotas), default=None)


def _read_member_quota(address: str, tls: Tls | None) -> int | None:
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(_connect(address, tls)) as member:
        member.request("GET", "/metrics")
        if found := _QUOTA.search(member.getresponse().read()):
            return int(float(found[1]))
    return None


def _connect(address: str, tls: Tls | None) -> http.client.HTTPConnection:
    if tls is None:
        return http.client.HTTPConnection(address, timeout=_TIMEOUT_SECONDS)
    return http.client.HTTPSConnection(address, timeout=_TIMEOUT_SECONDS, context=client_context(tls))
