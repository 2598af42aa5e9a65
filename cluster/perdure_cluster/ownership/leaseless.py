"""Lets a host join a store that is full and accepts only deletions, so that runs can still be read and purged.

A full store grants no lease, so the host keeps its membership, epoch and claims in memory and acts as the only host.
This is safe because the host may only delete, and only until some host claims a shard in the real store.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from perdure_cluster.keys import CLAIMS, LAST_CLAIM
from perdure_cluster.ownership.fence import EPOCHS
from perdure_cluster.ownership.membership import MEMBERS
from perdure_cluster.store.format_version import FORMAT_1_EPOCHS, check_format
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

_OWNERSHIP_PREFIXES = (MEMBERS, EPOCHS, CLAIMS, LAST_CLAIM)
_POLL_SECONDS = 0.1


class DeletionsOnly(StoreFull):
    """The store is full, and stays so until something is deleted."""


@dataclass(eq=False)
class _LocalLease:
    """An in-memory lease, which expires when the store has room for a real one."""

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
    """Wraps a store, and passes calls through until it is full. Only for a host with both Frontend and History."""

    def __init__(self, store: Store, space: SpaceMonitor) -> None:
        self._store = store
        self._space = space
        self._real_lease: Lease | None = None
        self._local: _LocalLease | None = None
        self._switched = asyncio.Event()

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        if self._local and any(each.key.startswith(_OWNERSHIP_PREFIXES) for each in (*guards, *writes)):
            return await self._commit_fenced(self._local, writes, guards)
        try:
            return await self._store.commit(writes, guards)
        except StoreFull:
            if not self._space.exhausted:
                raise
        if self._real_lease and all(write.key.startswith(_OWNERSHIP_PREFIXES) for write in writes):
            # The host can no longer write an epoch or a claim, so it gives up its lease and rejoins with a local one.
            await self._real_lease.revoke()
            raise GuardFailed("The lease was given up, since the store is full.")
        raise self._refusal()

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        if self._local and all(each.key.startswith(_OWNERSHIP_PREFIXES) for each in ranges):
            return await self._local.keys.read(ranges)
        return await self._store.read(ranges)

    async def lease(self, seconds: int) -> Lease:
        self._real_lease = None
        await self._switch(None)
        try:
            # A host that started on a full store has not written the format version yet.
            await check_format(self._store)
            self._real_lease = await self._store.lease(seconds)
        except StoreFull:
            local = await self._join_alone(seconds) if self._space.exhausted else None
            if local:
                return local
            raise
        return self._real_lease

    def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        if prefix.startswith(_OWNERSHIP_PREFIXES):
            return self._watch_ownership(prefix, after_revision)
        return self._store.watch(prefix, after_revision)

    async def close(self) -> None:
        await self._switch(None)
        await self._store.close()

    async def _join_alone(self, seconds: int) -> _LocalLease | None:
        claims, earlier_hosts, last = await self._store.read(
            [prefix_range(CLAIMS, 1), prefix_range(FORMAT_1_EPOCHS, 1), Range(LAST_CLAIM)]
        )
        if claims.items or earlier_hosts.items:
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
        in_memory = [write for write in writes if write.key.startswith(_OWNERSHIP_PREFIXES)]
        stored = [write for write in writes if not write.key.startswith(_OWNERSHIP_PREFIXES)]
        if any(isinstance(write, Put) for write in stored):
            raise self._refusal()
        if local.revoked:
            raise GuardFailed("The lease is gone.")
        revision = await local.keys.commit(in_memory, guards)
        if not in_memory:
            await self._store.commit(stored, [local.unclaimed])
        return revision

    async def _watch_ownership(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        """Raises Compacted when the ownership keys move between the store and memory, so that the watcher relists."""
        changes = (self._local.keys if self._local else self._store).watch(prefix, after_revision)
        switched = asyncio.ensure_future(self._switched.wait())
        next_changes = asyncio.ensure_future(anext(changes))
        try:
            while True:
                done, _ = await asyncio.wait([next_changes, switched], return_when=asyncio.FIRST_COMPLETED)
                if next_changes not in done:
                    raise Compacted("The host has joined again.")
                yield next_changes.result()
                next_changes = asyncio.ensure_future(anext(changes))
        finally:
            switched.cancel()
            next_changes.cancel()

    def _refusal(self) -> DeletionsOnly:
        return DeletionsOnly(self._space.explain(self._space.used(), "and takes nothing but purges"))
