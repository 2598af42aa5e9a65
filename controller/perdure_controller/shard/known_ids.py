"""A Bloom filter of the workflow ids in this host's shards, so that a start with a new id needs no read."""

import asyncio
import hashlib
from collections.abc import Iterable

from perdure_cluster.store.interface import prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.storage.layout import current_executions_prefix
from perdure_protocol.tuning import Tuning

_PAUSE_SECONDS = 0.002


class KnownIds:
    """Only workflows that are not cached are looked up here, so an id is added when it leaves the cache."""

    def __init__(self, reader: BatchedReader, tuning: Tuning) -> None:
        self._tuning = tuning
        self._reader = reader
        self._bits = bytearray()
        self._count = 0
        self._scanned: set[int] = set()
        # The shards to scan, each with a token that detects a scan which the shard's move has made stale.
        self._wanted: dict[int, object] = {}
        self._work = asyncio.Event()

    def is_new(self, shard: int, current_execution_key: bytes) -> bool:
        """True only if the id is certainly not in the store."""
        if shard not in self._scanned:
            return False
        (byte, mask), (other_byte, other_mask) = self._positions(current_execution_key)
        return not (self._bits[byte] & mask and self._bits[other_byte] & other_mask)

    def learn(self, shard: int) -> None:
        """Scans a shard in the background. Called at its first new id, so that a takeover does not pay for a scan."""
        if shard not in self._scanned:
            self._wanted.setdefault(shard, object())
            self._work.set()

    def add(self, current_execution_key: bytes) -> None:
        if self._count >= self._tuning.known_id_capacity:
            self._bits, self._count = bytearray(), 0
            self._scanned.clear()
            self._wanted.clear()
        self._bits = self._bits or bytearray(self._tuning.known_id_bits // 8)
        self._count += 1
        for byte, mask in self._positions(current_execution_key):
            self._bits[byte] |= mask

    def forget(self, shards: Iterable[int]) -> None:
        """Another host may now start workflows in these shards."""
        for shard in shards:
            self._scanned.discard(shard)
            self._wanted.pop(shard, None)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self._wanted:
                await self._scan(*next(iter(self._wanted.items())))

    async def _scan(self, shard: int, token: object) -> None:
        async for items in self._reader.scan(prefix_range(current_executions_prefix(shard))):
            for item in items:
                self.add(item.key)
            await asyncio.sleep(_PAUSE_SECONDS)
        if self._wanted.get(shard) is token:
            del self._wanted[shard]
            self._bits = self._bits or bytearray(self._tuning.known_id_bits // 8)
            self._scanned.add(shard)

    def _positions(self, key: bytes) -> tuple[tuple[int, int], tuple[int, int]]:
        """The key's two bits, each as the index of a byte and a mask."""
        number = int.from_bytes(hashlib.blake2s(key, digest_size=8).digest())
        first, second = number % self._tuning.known_id_bits, (number >> 32) % self._tuning.known_id_bits
        return (first // 8, 1 << (first % 8)), (second // 8, 1 << (second % 8))
