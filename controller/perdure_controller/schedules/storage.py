"""One schedule's keys, and the copy of them that its owner keeps in memory."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from perdure_cluster.keys import decode_segment, encode_segment, shard_prefix
from perdure_cluster.registry.schedules import listing_key
from perdure_cluster.store.interface import Delete, Put, Range, Write, prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.schedules.views import list_entry
from perdure_controller.schedules.writer import ScheduleWriter
from perdure_protocol.errors import CallError
from perdure_protocol.proto.schedule_pb2 import ScheduleRecord
from perdure_protocol.tuning import Tuning
from perdure_protocol.util.clock import Clock

# A schedule's namespace and id.
Name = tuple[str, str]
Changed = TypeVar("Changed", bound=ScheduleRecord | None)

_PARTS = ("progress", "definition", "outcome")


async def names_in_shard(reader: BatchedReader, shard: int) -> list[Name]:
    prefix = _prefix(shard, "progress")
    # Most shards have none, and this read shares a request with the other shards'.
    (first,) = await reader.read(prefix_range(prefix, limit=1))
    if not first.items:
        return []
    names = [item.key[len(prefix) :].split(b"/") async for items in reader.scan(prefix_range(prefix)) for item in items]
    return [(decode_segment(namespace), decode_segment(schedule_id)) for namespace, schedule_id in names]


def _prefix(shard: int, part: str) -> bytes:
    return shard_prefix(shard) + f"schedules/{part}/".encode()


class StoredSchedule:
    def __init__(self, name: Name, reader: BatchedReader, writer: ScheduleWriter, clock: Clock, tuning: Tuning) -> None:
        # The durable record, or None if there is none or a write's outcome is unknown. Replaced, never mutated.
        self.record: ScheduleRecord | None = None
        # False from when the shard is lost, even if it is regained: another host may have changed the keys.
        self.owned = True
        shard, suffix = tuning.shard_of(*name), b"/".join(map(encode_segment, name))
        self._keys = {part: _prefix(shard, part) + suffix for part in _PARTS}
        self._listing_key = listing_key(*name)
        self._reader = reader
        self._writer = writer
        self._clock = clock
        self._lock = asyncio.Lock()
        self._in_doubt = True

    async def read(self) -> ScheduleRecord | None:
        async with self._lock:
            return await self._loaded()

    async def change(
        self, transition: Callable[[ScheduleRecord | None], Changed], *, check_ownership: bool = True
    ) -> Changed:
        """Applies the transition to a copy of the record, and commits the result.

        An error waits for proof that this host still owns the shard. With `check_ownership`, so does a no-op.
        """
        async with self._lock:
            before = await self._loaded()
            try:
                after = transition(ScheduleRecord.FromString(before.SerializeToString()) if before else None)
            except CallError:
                await self._commit([])
                raise
            if writes := self._writes(before, after):
                self.record, self._in_doubt = None, True
                await self._commit(writes)
                self.record, self._in_doubt = after, False
            elif check_ownership:
                await self._commit([])
            return after

    async def _loaded(self) -> ScheduleRecord | None:
        if self._in_doubt:
            # An empty commit waits for any write that a cancelled caller left in flight.
            await self._commit([])
            pages = await self._reader.read(*map(Range, self._keys.values()))
            if pages[0].items:
                self.record = ScheduleRecord()
                for part, page in zip(_PARTS, pages, strict=True):
                    getattr(self.record, part).ParseFromString(page.items[0].value)
            self._in_doubt = False
        return self.record

    def _writes(self, before: ScheduleRecord | None, after: ScheduleRecord | None) -> list[Write]:
        if after is None:
            return [Delete(key) for key in (*self._keys.values(), self._listing_key)] if before else []
        writes: list[Write] = [
            Put(key, getattr(after, part).SerializeToString())
            for part, key in self._keys.items()
            if before is None or getattr(after, part) != getattr(before, part)
        ]
        if writes:
            writes.append(Put(self._listing_key, list_entry(after, self._clock.now()).SerializeToString()))
        return writes

    async def _commit(self, writes: list[Write]) -> None:
        await self._writer.commit(writes, lambda: self.owned)
