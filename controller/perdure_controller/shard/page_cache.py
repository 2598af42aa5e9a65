"""Caches events between the pages of a history, so that each stored record is read about once."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_controller.machine.facts import Fact
from perdure_controller.machine.record_format import StoredItems
from perdure_controller.shard.cached_run import CachedRun
from perdure_protocol.limits import MIB

_KEEP_SECONDS = 30
# Past this, the batches of the readers that have paused the longest are dropped.
_MAX_KEPT_BYTES = 128 * MIB
# A reader that asks more often than this keeps its batches, or concurrent readers would evict each other's.
_ACTIVE_SECONDS = 2


class EventBatch(NamedTuple):
    """The facts of one or more whole records, which are rendered only as they are read."""

    first: int
    facts: Sequence[Fact]
    # The items of streams in the same records.
    items: list[StoredItems]
    size: int

    @property
    def end(self) -> int:
        return self.first + len(self.facts)


@dataclass(slots=True)
class _Kept:
    used_at: float = 0
    batches: list[EventBatch] = field(default_factory=list)


class PageCache:
    """Holds the partly read batches of each run that has more pages to come. Such a run is not evicted."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Least recently used first.
        self._kept: OrderedDict[CachedRun, _Kept] = OrderedDict()
        self._sweeping = False

    def __contains__(self, cached: CachedRun) -> bool:
        return cached in self._kept

    def find(self, cached: CachedRun, event_id: int) -> EventBatch | None:
        kept = self._kept.get(cached)
        return next((each for each in kept.batches if each.first <= event_id < each.end), None) if kept else None

    def keep(self, cached: CachedRun, batch: EventBatch | None = None) -> None:
        kept = self._kept.setdefault(cached, _Kept())
        self._kept.move_to_end(cached)
        kept.used_at = self._loop.time()
        if batch and self.find(cached, batch.first) is None:
            kept.batches.append(batch)
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_ACTIVE_SECONDS, self._sweep)

    def discard(self, cached: CachedRun, batch: EventBatch) -> None:
        if kept := self._kept.get(cached):
            kept.batches = [each for each in kept.batches if each is not batch]

    def finish(self, cached: CachedRun) -> None:
        """A reader has had its last page. Batches that are left are another reader's."""
        kept = self._kept.get(cached)
        if kept and not kept.batches:
            del self._kept[cached]

    def _size(self, cached: CachedRun) -> int:
        return cached.recent_bytes + sum(batch.size for batch in self._kept[cached].batches)

    def _sweep(self) -> None:
        total = sum(map(self._size, self._kept))
        for cached, kept in list(self._kept.items()):
            idle = self._loop.time() - kept.used_at
            if idle < (_ACTIVE_SECONDS if total > _MAX_KEPT_BYTES else _KEEP_SECONDS):
                break
            total -= self._size(cached)
            del self._kept[cached]
        self._sweeping = bool(self._kept)
        if self._sweeping:
            self._loop.call_later(_ACTIVE_SECONDS, self._sweep)
