"""Picks the one replica that reconciles.

Every start is idempotent and every write conditional, so two leaders at once only waste work. That lets the Lease be
short, and lets a leader go on while the API server is slow, until it sees that another has taken over.
"""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from perdure_operator.kube.api import ApiError, ConflictOrNotFound, Json
from perdure_operator.kube.client import KubeClient

log = logging.getLogger(__name__)

LEASE_NAME = "perdure-operator"
_SECONDS = 5
_RENEW_SECONDS = 1.5
_POLL_SECONDS = 0.5


class LeaderLease:
    def __init__(self, connection: KubeClient, namespace: str, identity: str) -> None:
        self._request = connection.request
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._identity = identity
        self._seen: Json = {}
        # By our own clock, since the holder's may differ.
        self._seen_at = 0.0

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(_POLL_SECONDS)

    async def keep(self) -> None:
        """Returns when another replica has taken it."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            if await self._try() is False:
                return

    async def release(self) -> None:
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                if await self._read() == self._identity:
                    await self._write("")

    async def _try(self) -> bool | None:
        """Whether we hold it now; None if that is not known."""
        try:
            # A renewal needs no read: its write is refused if the Lease has changed.
            holder = self._identity if _holder_of(self._seen) == self._identity else await self._read()
            if holder not in ("", self._identity) and time.monotonic() < self._seen_at + _SECONDS:
                return False
            await self._write(self._identity)
        except ConflictOrNotFound:
            self._seen = {}
            return None
        except ApiError as error:
            log.warning("Cannot take or renew the operator's Lease, in its kube context's namespace: %s", error)
            await asyncio.sleep(_RENEW_SECONDS)
            return None
        return True

    async def _read(self) -> str:
        """Who holds it."""
        try:
            lease = await self._request("GET", f"{self._leases}/{LEASE_NAME}")
        except ConflictOrNotFound:
            lease = {}
        if lease != self._seen:
            self._seen, self._seen_at = lease, time.monotonic()
        return _holder_of(lease)

    async def _write(self, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _SECONDS, "renewTime": now}
        if self._seen:
            self._seen = await self._request("PUT", f"{self._leases}/{LEASE_NAME}", self._seen | {"spec": spec})
        else:
            self._seen = await self._request("POST", self._leases, {"metadata": {"name": LEASE_NAME}, "spec": spec})


def _holder_of(lease: Json) -> str:
    return str(lease.get("spec", {}).get("holderIdentity", ""))
