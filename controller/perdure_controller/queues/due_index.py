"""Loads passivated runs when the time of their entry in the due index comes."""

import asyncio
import logging
import math
from collections.abc import Iterable

from perdure_cluster.keys import shard_prefix
from perdure_cluster.store.interface import Range, prefix_end
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.machine import deadlines
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.layout import DUE, parse_run_name, parse_time
from perdure_protocol.errors import RETRYABLE, FailedPrecondition, NotFound
from perdure_protocol.util.background import log_failure
from perdure_protocol.util.units import SECOND

log = logging.getLogger(__name__)

_WAKE_CONCURRENCY = 512
_RETRY_AFTER = SECOND


class DueIndex:
    """Keeps only each shard's earliest due time in memory, however many runs are passivated."""

    def __init__(self, runs: Runs, reader: BatchedReader) -> None:
        self._runs = runs
        self._reader = reader
        self._next: dict[int, int] = {}
        self._earlier = asyncio.Event()
        self.waking = False

    def earliest(self) -> int | None:
        return min(self._next.values(), default=None)

    def scan_at(self, shard: int, when: int = 0) -> None:
        if shard not in self._next or when < self._next[shard]:
            self._next[shard] = when
            self._earlier.set()

    def forget(self, shards: Iterable[int]) -> None:
        for shard in shards:
            self._next.pop(shard, None)

    async def run(self) -> None:
        while True:
            now = self._runs.clock.now()
            due = [shard for shard, when in self._next.items() if when <= now]
            if not due:
                await self._runs.clock.wait(self._earlier, self.earliest())
                continue
            self.forget(due)
            self.waking = True
            per_shard = math.ceil(_WAKE_CONCURRENCY / len(due))
            await asyncio.gather(*(self._scan(shard, now, per_shard) for shard in due))
            self.waking = False

    def note_entry(self, cached: CachedRun) -> None:
        if cached.passivated and cached.run.close is None:
            for key in cached.index_keys:
                if key.startswith(cached.keys.shard + DUE):
                    self.scan_at(cached.workflow.shard, parse_time(key))

    async def _scan(self, shard: int, now: int, limit: int) -> None:
        prefix = shard_prefix(shard) + DUE
        start, failed = prefix, False
        try:
            # Entries that cannot be woken are skipped, so that they hold up no others.
            while True:
                (page,) = await self._reader.read(Range(start, prefix_end(prefix), limit + 1))
                due = [item.key for item in page.items[:limit] if parse_time(item.key) <= now]
                woken = await asyncio.gather(*map(self._wake, due))
                failed |= not all(woken)
                if len(due) == len(page.items):
                    break
                if any(woken) or not due:
                    self.scan_at(shard, parse_time(page.items[len(due)].key))
                    break
                start = page.items[len(due)].key
        except Exception as error:
            log_failure(log, error, "Could not read the due runs of shard %d", shard)
            failed = True
        if failed and self._runs.cache.owns(shard):
            self.scan_at(shard, self._runs.clock.now() + _RETRY_AFTER)

    async def _wake(self, key: bytes) -> bool:
        try:
            await self._runs.update(*parse_run_name(key), _wake)
        except (NotFound, FailedPrecondition, *RETRYABLE):
            return False
        except Exception:
            log.exception("Could not wake the run of %r", key)
            return False
        return True


def _wake(run: Run) -> None:
    # Even with nothing due, the change moves the run out of this index.
    run.change()
    deadlines.fire(run)
