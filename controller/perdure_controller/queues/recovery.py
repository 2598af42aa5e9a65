"""Loads a shard's active runs after a takeover or a failed commit, so that their unfinished work resumes."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from perdure_cluster.keys import shard_prefix
from perdure_cluster.ownership.shards import ShardOwnership
from perdure_cluster.store.interface import Delete, Item, Range, prefix_end, prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.queues.due_index import DueIndex
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.layout import ACTIVE, STAGED, parse_run_name
from perdure_protocol.errors import NotFound
from perdure_protocol.util.background import log_failure

log = logging.getLogger(__name__)

_LOAD_CONCURRENCY = 64
_FIRST_READ_KEYS = 64
_RETRY_SECONDS = 0.5


class ShardRecovery:
    def __init__(self, runs: Runs, ownership: ShardOwnership, reader: BatchedReader, due: DueIndex) -> None:
        self._runs = runs
        self._ownership = ownership
        self._reader = reader
        self._due = due
        self._wanted: dict[int, None] = {}
        self._work = asyncio.Event()
        self._loads = asyncio.Semaphore(_LOAD_CONCURRENCY)

    def recover(self, shards: Iterable[int]) -> None:
        self._wanted.update(dict.fromkeys(shards))
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            shards, self._wanted = [shard for shard in self._wanted if self._ownership.owns(shard)], {}
            await asyncio.gather(*map(self._recover, shards))
            if self._wanted:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _recover(self, shard: int) -> None:
        self._due.scan_at(shard)
        prefix = shard_prefix(shard)
        try:
            active, staged = await self._reader.read(
                prefix_range(prefix + ACTIVE, _FIRST_READ_KEYS), prefix_range(prefix + STAGED)
            )
            items = active.items
            if active.total > len(items):
                items = [item async for page in self._reader.scan(prefix_range(prefix + ACTIVE)) for item in page]
            await asyncio.gather(*(self._load(shard, item.key) for item in items))
            for marker in staged.items:
                await self._delete_staged(shard, marker)
        except Exception as error:
            log_failure(log, error, "Could not recover shard %d", shard)
            self.recover([shard])

    async def _load(self, shard: int, key: bytes) -> None:
        async with self._loads:
            try:
                with contextlib.suppress(NotFound):
                    await self._runs.find(*parse_run_name(key), allow_corrupt=True)
            except Exception as error:
                log_failure(log, error, "Could not load the run of %r", key)
                self.recover([shard])

    async def _delete_staged(self, shard: int, marker: Item) -> None:
        """Deletes chunks that were staged and never published. The lock keeps out a commit that would publish them."""
        async with self._ownership.lock:
            (page,) = await self._reader.read(Range(marker.key))
            if self._ownership.owns(shard) and page.items:
                await self._ownership.commit([Delete(marker.key), Delete(marker.value, prefix_end(marker.value))])
