"""Fencing: every transaction of a host is guarded by the host's epoch key, so a stale write cannot be applied."""

import contextlib
from collections.abc import Sequence

from perdure_cluster.keys import ROOT, encode_segment
from perdure_cluster.ownership.membership import HostIdentity
from perdure_cluster.store.interface import (
    BATCH_OPERATIONS,
    Guard,
    GuardFailed,
    Put,
    Range,
    Store,
    StoreFull,
    StoreUnavailable,
    Write,
)
from perdure_protocol.util.background import retry_forever

EPOCHS = ROOT + b"fences/"


def epoch_key(host_id: str) -> bytes:
    return EPOCHS + encode_segment(host_id)


class Fence:
    """Not for concurrent use. The epoch key is attached to the host's lease, so commits fail once the lease is gone."""

    def __init__(self, store: Store, identity: HostIdentity) -> None:
        self.identity = identity
        self.epoch = ""
        self._store = store
        self._guard = Guard(epoch_key(identity.id), 0)
        self._epoch_put = Put(self._guard.key, b"", identity.lease.id)
        # True if a write from the current epoch may still be applied, or there is no epoch yet.
        self._in_doubt = True

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = (), *, bump: bool = False) -> int:
        """Raises StoreUnavailable only once the writes either have been applied or never can be."""
        await self.ensure_epoch()
        # Stays set if the caller is cancelled.
        self._in_doubt = bool(writes)
        # Rewriting the key with the data makes the next guard fail if the store is restored from a backup.
        # A batch of deletions leaves the key alone, because a full store refuses any batch that has a put.
        rewrites_key = bump or (len(writes) < BATCH_OPERATIONS and any(isinstance(write, Put) for write in writes))
        batch = [*writes, self._epoch_put] if rewrites_key else writes
        try:
            revision = await self._store.commit(batch, [self._guard, *guards])
        except StoreUnavailable:
            # The outcome stays unknown even if the lease turns out to be gone.
            with contextlib.suppress(GuardFailed):
                await self.ensure_epoch()
            raise
        except Exception as error:
            # The outcome is final, but a full store may have applied the batch before it reported the error.
            if rewrites_key and not bump and isinstance(error, StoreFull):
                revision = await retry_forever(self._later_revision)
                self._guard = Guard(self._guard.key, revision or self._guard.revision)
            self._in_doubt = bump
            raise
        self._in_doubt = False
        if bump:
            self._begin_epoch(revision)
        elif rewrites_key:
            self._guard = Guard(self._guard.key, revision)
        return revision

    async def check_not_restored(self) -> None:
        """Gives up the lease if the store was restored, which an idle host would not notice. Needs no lock."""
        key, known = self._guard
        (page,) = await self._store.read([Range(key)])
        if page.items and page.items[0].revision < known:
            self.identity.ended.set()

    async def ensure_epoch(self) -> None:
        """Begins a new epoch if a write is in doubt, retrying forever. Raises GuardFailed if the lease is gone."""
        if self._in_doubt:
            revision = await retry_forever(self._rewrite_key, max_pause=0.2)
            if not revision:
                self.identity.ended.set()
                raise GuardFailed("The epoch key is gone.")
            self._begin_epoch(revision)
            self._in_doubt = False

    async def _rewrite_key(self) -> int:
        # Guarded, so that an attempt which arrives late cannot end the epoch that a later one began.
        try:
            return await self._store.commit([self._epoch_put], [self._guard])
        except GuardFailed:
            # Only this host writes the key: either an earlier attempt was applied, or the lease is gone.
            return await self._later_revision()

    async def _later_revision(self) -> int:
        (page,) = await self._store.read([Range(self._guard.key)])
        return page.items[0].revision if page.items and page.items[0].revision > self._guard.revision else 0

    def _begin_epoch(self, revision: int) -> None:
        self._guard = Guard(self._guard.key, revision)
        self.epoch = f"{encode_segment(self.identity.id).decode()}.{revision}"
