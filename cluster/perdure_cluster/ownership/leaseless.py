"""Lets a host join a store that takes nothing but deletions, so that runs can still be read and purged.

Such a store grants no lease. So the host keeps its membership, its epoch and its claims in memory, and takes itself for
the only host. That is safe because it may only delete, and only for as long as no host claims a shard in the store.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from perdure_cluster.keys import CLAIMS, LAST_CLAIM
from perdure_cluster.ownership.fence import EPOCHS
from perdure_cluster.ownership.membership import MEMBERS
from perdure_cluster.store.format_version import check_format
from perdure_cluster.store.interface import (
    Change,
    Compacted,
    Guard,
    GuardFailed,
    Lease,
    Page,
    Put,
    Range,
    Store,
    StoreFull,
    Write,
    prefix_range,
)
from perdure_cluster.store.space import SpaceMonitor
from perdure_cluster.store.sqlite import SqliteStore

log = logging.getLogger(__name__)

_OWNERSHIP = (MEMBERS, EPOCHS, CLAIMS, LAST_CLAIM)
_POLL_SECONDS = 0.1


class DeletionsOnly(StoreFull):
    """The store is full, and stays so until something is deleted."""


@dataclass(eq=False)
class _LocalLease:
    """Ends when the store has room for a real one."""

    space: SpaceMonitor
    # Fails once any host has claimed a shard in the store.
    unclaimed: Guard
    keys: SqliteStore = field(default_factory=lambda: SqliteStore(None, None))
    id: int = 0
    revoked: bool = False

    async def expired(self) -> None:
        while self.space.exhausted and not self.revoked:
            await asyncio.sleep(_POLL_SECONDS)

    async def revoke(self) -> None:
        self.revoked = True


class LeaselessFallback:
    """A store as it is, until its space is exhausted. Only for a host that serves both Frontend and History."""

    def __init__(self, store: Store, space: SpaceMonitor) -> None:
        self._store = store
        self._space = space
        self._real: Lease | None = None
        self._local: _LocalLease | None = None
        self._switched = asyncio.Event()

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        if self._local and any(each.key.startswith(_OWNERSHIP) for each in (*guards, *writes)):
            return await self._commit_fenced(self._local, writes, guards)
        try:
            return await self._store.commit(writes, guards)
        except StoreFull:
            if not self._space.exhausted:
                raise
        if self._real and all(write.key.startswith(_OWNERSHIP) for write in writes):
            # With no new epoch or claim, the lease is only in the way.
            await self._real.revoke()
            raise GuardFailed("The lease was given up, since the store is full.")
        raise self._refusal()

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        is_local = self._local and all(each.key.startswith(_OWNERSHIP) for each in ranges)
        return await (self._local.keys if self._local and is_local else self._store).read(ranges)

    async def lease(self, seconds: int) -> Lease:
        self._real = None
        await self._switch(None)
        try:
            # A host that started on a full store could not mark it with its format.
            await check_format(self._store)
            self._real = await self._store.lease(seconds)
        except StoreFull:
            if self._space.exhausted and (local := await self._join_alone(seconds)):
                return local
            raise
        return self._real

    def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        return (self._watch_ownership if prefix.startswith(_OWNERSHIP) else self._store.watch)(prefix, after_revision)

    async def close(self) -> None:
        await self._switch(None)
        await self._store.close()

    async def _join_alone(self, seconds: int) -> _LocalLease | None:
        claims, last = await self._store.read([prefix_range(CLAIMS, 1), Range(LAST_CLAIM)])
        if claims.items:
            return None
        local = _LocalLease(self._space, Guard(LAST_CLAIM, last.items[0].revision if last.items else 0))
        local.id = (await local.keys.lease(seconds)).id
        await self._switch(local)
        log.warning("The store is full and grants no lease, so this host serves only reads and purges")
        return local

    async def _switch(self, local: _LocalLease | None) -> None:
        before, self._local = self._local, local
        if before is not local:
            self._switched.set()
            self._switched = asyncio.Event()
            if before:
                await before.keys.close()

    async def _commit_fenced(self, local: _LocalLease, writes: Sequence[Write], guards: Sequence[Guard]) -> int:
        in_memory = [write for write in writes if write.key.startswith(_OWNERSHIP)]
        stored = [write for write in writes if not write.key.startswith(_OWNERSHIP)]
        if any(isinstance(write, Put) for write in stored):
            raise self._refusal()
        if local.revoked:
            raise GuardFailed("The lease is gone.")
        revision = await local.keys.commit(in_memory, guards)
        if not in_memory:
            await self._store.commit(stored, [local.unclaimed])
        return revision

    async def _watch_ownership(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        """Ends when these keys move between the store and memory, so that the follower lists them again."""
        changes = (self._local.keys if self._local else self._store).watch(prefix, after_revision)
        switched = asyncio.ensure_future(self._switched.wait())
        following = asyncio.ensure_future(anext(changes))
        try:
            while following in (await asyncio.wait([following, switched], return_when=asyncio.FIRST_COMPLETED))[0]:
                yield following.result()
                following = asyncio.ensure_future(anext(changes))
        finally:
            switched.cancel()
            following.cancel()
        raise Compacted("The host has joined again.")

    def _refusal(self) -> DeletionsOnly:
        return DeletionsOnly(self._space.explain(self._space.used(), "and takes nothing but purges"))
