"""The reserve: ballast keys that only take up space, and are deleted when etcd is full.

A full etcd accepts no put and grants no lease, and clearing its alarm helps only once its file is under the quota.
It does accept deletions, so deleting the reserve makes room for hosts to join and for runs to be terminated and purged.
"""

import math

from aetcd import rpc

from perdure_cluster.store.etcd.store import EtcdStore
from perdure_cluster.store.interface import Delete, prefix_end
from perdure_protocol.limits import MIB

# Outside the root, so that a dump of Perdure's keys leaves it out.
RESERVE = b"/perdure-reserve/"

# etcd checks its quota against a size that lags by 100 ms, so the reserve must also cover 100 ms of a write burst.
_MAX_BYTES = 32 * MIB
_SHARE_OF_QUOTA = 1 / 8
PARTS = 32


class Reserve:
    """The parts are numbered from 0 with no gaps, so their count determines which exist."""

    def __init__(self, store: EtcdStore) -> None:
        self.full_bytes = self.held_bytes = 0
        self._store = store
        self._part_bytes = self._parts = 0

    def fit(self, quota_bytes: int) -> None:
        self._part_bytes = math.ceil(min(quota_bytes * _SHARE_OF_QUOTA, _MAX_BYTES) / PARTS)
        self.full_bytes = self._part_bytes * PARTS
        self._set_parts(self._parts)

    async def count(self) -> None:
        request = rpc.TxnRequest()
        request.success.add(request_range=rpc.RangeRequest(key=RESERVE, range_end=prefix_end(RESERVE), count_only=True))
        self._set_parts((await self._store.call("txn", request)).responses[0].response_range.count)

    async def refill(self, max_bytes: float) -> None:
        """Stops if another host adds or deletes a part meanwhile."""
        for _ in range(int(max_bytes // self._part_bytes)):
            # Not through `commit`, which would count these bytes as data.
            key, request = _key(self._parts), rpc.TxnRequest()
            request.compare.add(key=key, target=rpc.Compare.VERSION, version=0)
            if self._parts:
                request.compare.add(key=_key(self._parts - 1), target=rpc.Compare.VERSION, version=1)
            request.success.add(request_put=rpc.PutRequest(key=key, value=bytes(self._part_bytes)))
            if not (await self._store.call("txn", request)).succeeded:
                return
            self._set_parts(self._parts + 1)

    async def release(self, min_bytes: float) -> None:
        kept = max(self._parts - math.ceil(min_bytes / self._part_bytes), 0)
        await self._store.commit([Delete(_key(kept), prefix_end(RESERVE))])
        self._set_parts(kept)

    def _set_parts(self, parts: int) -> None:
        self._parts, self.held_bytes = parts, parts * self._part_bytes


def _key(number: int) -> bytes:
    return RESERVE + b"%02d" % number
