"""Leader election on a Kubernetes Lease: picks the one replica that reconciles.

Every start is idempotent and every write conditional, so two leaders at once only waste work. That lets the Lease be
short, and lets a leader continue while the API server is slow, until it sees that another has taken over. The
`kubernetes` package's own election steps down instead.
"""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from perdure_operator.kube.api import STALE_ERRORS, ApiError, Json
from perdure_operator.kube.client import KubeClient

log = logging.getLogger(__name__)

LEASE_NAME = "perdure-operator"
_DURATION_SECONDS = 5
_RENEW_SECONDS = 1.5
_POLL_SECONDS = 0.5


class LeaderLease:
    def __init__(self, client: KubeClient, namespace: str, identity: str) -> None:
        self._client = client
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._path = f"{self._leases}/{LEASE_NAME}"
        self._identity = identity
        self._observed: Json = {}
        # When the Lease last changed, by this process's clock: the holder's clock may be skewed.
        self._observed_at = 0.0

    async def acquire(self) -> None:
        while not await self._try_acquire_or_renew():
            await asyncio.sleep(_POLL_SECONDS)

    async def renew_until_lost(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            if await self._try_acquire_or_renew() is False:
                return

    async def release(self) -> None:
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                if await self._read() == self._identity:
                    await self._write("")

    async def _try_acquire_or_renew(self) -> bool | None:
        """Returns whether this replica now holds the Lease, or None if that is unknown."""
        try:
            # A renewal needs no read: its write is refused if the Lease has changed.
            holder = self._identity if _holder_of(self._observed) == self._identity else await self._read()
            if holder not in ("", self._identity) and time.monotonic() < self._observed_at + _DURATION_SECONDS:
                return False
            await self._write(self._identity)
        except STALE_ERRORS:
            self._observed = {}
            return None
        except ApiError as error:
            log.warning("Cannot take or renew the operator's Lease, in its kube context's namespace: %s", error)
            await asyncio.sleep(_RENEW_SECONDS)
            return None
        return True

    async def _read(self) -> str:
        """Returns the holder's identity, which is empty if the Lease is free."""
        lease = await self._client.get_or_none(self._path) or {}
        if lease != self._observed:
            self._observed, self._observed_at = lease, time.monotonic()
        return _holder_of(lease)

    async def _write(self, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _DURATION_SECONDS, "renewTime": now}
        lease = (self._observed or {"metadata": {"name": LEASE_NAME}}) | {"spec": spec}
        method, path = ("PUT", self._path) if self._observed else ("POST", self._leases)
        self._observed = await self._client.request(method, path, lease)


def _holder_of(lease: Json) -> str:
    return str(lease.get("spec", {}).get("holderIdentity", ""))
