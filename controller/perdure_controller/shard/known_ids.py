"""A Bloom filter of the workflow ids in this host's shards, so that a start with a new id needs no read."""

import asyncio
import hashlib
from collections.abc import Iterable

from perdure_cluster.store.interface import prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.storage.layout import current_executions_prefix

_BITS = 1 << 27
# Past this many ids, one new id in twenty would be read for after all.
_CAPACITY = _BITS // 8
_PAUSE_SECONDS = 0.002


class KnownIds:
    """It is asked only of workflows that are not in memory, and told of each as it leaves memory."""

    def __init__(self, reader: BatchedReader) -> None:
        self._reader = reader
        self._bits = bytearray()
        self._count = 0
        self._listed: set[int] = set()
        # Each shard's token, which tells a listing that has been overtaken.
        self._wanted: dict[int, object] = {}
        self._work = asyncio.Event()

    def is_new(self, shard: int, current_execution_key: bytes) -> bool:
        """False if it cannot tell."""
        if shard not in self._listed:
            return False
        first, second = _positions(current_execution_key)
        return not (self._bits[first >> 3] >> (first & 7) & self._bits[second >> 3] >> (second & 7) & 1)

    def learn(self, shard: int) -> None:
        """Lists a shard in the background. Only one that gets new ids is worth it, so a takeover does not wait."""
        if shard not in self._listed:
            self._wanted.setdefault(shard, object())
            self._work.set()

    def add(self, current_execution_key: bytes) -> None:
        if self._count >= _CAPACITY:
            self._bits, self._count = bytearray(), 0
            self._listed.clear()
            self._wanted.clear()
        self._bits = self._bits or bytearray(_BITS // 8)
        self._count += 1
        for position in _positions(current_execution_key):
            self._bits[position >> 3] |= 1 << (position & 7)

    def forget(self, shards: Iterable[int]) -> None:
        """Another host may now start workflows in these."""
        for shard in shards:
            self._listed.discard(shard)
            self._wanted.pop(shard, None)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self._wanted:
                await self._list(*next(iter(self._wanted.items())))

    async def _list(self, shard: int, token: object) -> None:
        async for items in self._reader.scan(prefix_range(current_executions_prefix(shard))):
            for item in items:
                self.add(item.key)
            await asyncio.sleep(_PAUSE_SECONDS)
        if self._wanted.get(shard) is token:
            del self._wanted[shard]
            self._bits = self._bits or bytearray(_BITS // 8)
            self._listed.add(shard)


def _positions(key: bytes) -> tuple[int, int]:
    number = int.from_bytes(hashlib.blake2s(key, digest_size=8).digest())
    return number % _BITS, (number >> 32) % _BITS
