"""Keys that only take up space, to be deleted when etcd is full.

A full etcd takes no put and grants no lease, and clearing its alarm helps only once its file is under the quota.
It does take deletions. So deleting these makes the room in which hosts join, and runs are terminated and purged.
"""

import math

from aetcd import rpc

from perdure_cluster.store.etcd.store import EtcdStore
from perdure_cluster.store.interface import Delete, prefix_end
from perdure_protocol.limits import MIB

# Outside the root, so that a dump of Perdure's keys leaves it out.
RESERVE = b"/perdure-reserve/"

# etcd compares its quota with a size that lags by 100 ms, so the reserve must also make up for that much of a burst.
_MAX_BYTES = 32 * MIB
_SHARE_OF_QUOTA = 1 / 8
PARTS = 32


class Reserve:
    """Its parts are numbered from 0 with no gap, so their count says which exist."""

    def __init__(self, store: EtcdStore) -> None:
        self.full_bytes = self.held_bytes = 0
        self._store = store
        self._part_bytes = self._parts = 0

    def fit(self, quota_bytes: int) -> None:
        self._part_bytes = math.ceil(min(quota_bytes * _SHARE_OF_QUOTA, _MAX_BYTES) / PARTS)
        self.full_bytes = self._part_bytes * PARTS
        self._note(self._parts)

    async def count(self) -> None:
        request = rpc.TxnRequest()
        request.success.add(request_range=rpc.RangeRequest(key=RESERVE, range_end=prefix_end(RESERVE), count_only=True))
        self._note((await self._store.call("txn", request)).responses[0].response_range.count)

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
            self._note(self._parts + 1)

    async def release(self, min_bytes: float) -> None:
        kept = max(self._parts - math.ceil(min_bytes / self._part_bytes), 0)
        await self._store.commit([Delete(_key(kept), prefix_end(RESERVE))])
        self._note(kept)

    def _note(self, parts: int) -> None:
        self._parts, self.held_bytes = parts, parts * self._part_bytes


def _key(number: int) -> bytes:
    return RESERVE + b"%02d" % number
