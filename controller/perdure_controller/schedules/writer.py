"""Commits many schedules' changes in few fenced transactions, so that a busy minute does not hold up runs."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perdure_cluster.ownership.shards import FENCED_BYTES, FENCED_OPERATIONS, ShardOwnership
from perdure_cluster.store.interface import Put, Write
from perdure_protocol.errors import Moved
from perdure_protocol.util.background import Background


class _Entry(NamedTuple):
    writes: Sequence[Write]
    still_owned: Callable[[], bool]
    done: asyncio.Future[None]


class ScheduleWriter:
    def __init__(self, ownership: ShardOwnership, background: Background) -> None:
        self._ownership = ownership
        self._background = background
        self._queue: deque[_Entry] = deque()
        self._sending = False

    async def commit(self, writes: Sequence[Write], still_owned: Callable[[], bool]) -> None:
        """In the order of the calls. With no writes, it checks that this host still holds its shards."""
        done = asyncio.get_running_loop().create_future()
        self._queue.append(_Entry(writes, still_owned, done))
        if not self._sending:
            self._sending = True
            self._background.spawn(self._send_all())
        await done

    async def _send_all(self) -> None:
        try:
            while self._queue:
                async with self._ownership.lock:
                    await self._send(self._take())
        finally:
            self._sending = False
            while self._queue:
                self._queue.popleft().done.cancel()

    def _take(self) -> list[_Entry]:
        batch: list[_Entry] = []
        operations = size = 0
        while self._queue:
            writes, still_owned, done = self._queue[0]
            operations += len(writes)
            size += sum(len(write.key) + (len(write.value) if isinstance(write, Put) else 0) for write in writes)
            if batch and (operations > FENCED_OPERATIONS or size > FENCED_BYTES):
                break
            entry = self._queue.popleft()
            if done.cancelled():
                continue
            if still_owned():
                batch.append(entry)
            else:
                done.set_exception(Moved("The schedule's shard has moved."))
        return batch

    async def _send(self, batch: list[_Entry]) -> None:
        if not batch:
            return
        try:
            await self._ownership.commit([write for entry in batch for write in entry.writes])
            for entry in batch:
                if not entry.done.done():
                    entry.done.set_result(None)
        except Exception as error:
            for entry in batch:
                if not entry.done.done():
                    entry.done.set_exception(error)
        finally:
            for entry in batch:
                entry.done.cancel()
