"""A host's epoch key, which every one of its transactions compares."""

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

EPOCHS = ROOT + b"epochs/"


class Fence:
    """For one caller at a time. The key is on the host's lease, so its transactions fail once the lease is gone."""

    def __init__(self, store: Store, identity: HostIdentity) -> None:
        self.identity = identity
        self.epoch = ""
        self._store = store
        self._guard = Guard(EPOCHS + encode_segment(identity.id), 0)
        self._bump = Put(self._guard.key, b"", identity.lease.id)
        # A write under the current epoch may yet be applied, or there is no epoch yet.
        self._in_doubt = True

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = (), *, bump: bool = False) -> int:
        """Raises StoreUnavailable only once the writes either have been applied or never can be."""
        await self.ensure_epoch()
        # Stays set if the caller is cancelled.
        self._in_doubt = bool(writes)
        # The key moves with the data, so a store that is restored from a backup fails the next comparison.
        # Deletions alone leave it, since a full store takes them only without a put.
        moves = bump or (len(writes) < BATCH_OPERATIONS and any(isinstance(write, Put) for write in writes))
        try:
            revision = await self._store.commit([*writes, self._bump] if moves else writes, [self._guard, *guards])
        except StoreUnavailable:
            # The outcome stays unknown even if the lease turns out to be gone.
            with contextlib.suppress(GuardFailed):
                await self.ensure_epoch()
            raise
        except Exception as error:
            # Refused for good, though a full store may have taken the batch first.
            if moves and not bump and isinstance(error, StoreFull):
                self._guard = self._guard._replace(
                    revision=await retry_forever(self._later_revision) or self._guard.revision
                )
            self._in_doubt = bump
            raise
        self._in_doubt = False
        if bump:
            self._enter(revision)
        elif moves:
            self._guard = Guard(self._guard.key, revision)
        return revision

    async def check_not_restored(self) -> None:
        """For an idle host, which would otherwise not look again at runs that a restore has reopened. Needs no lock."""
        key, known = self._guard
        (page,) = await self._store.read([Range(key)])
        if page.items and page.items[0].revision < known:
            self.identity.ended.set()

    async def ensure_epoch(self) -> None:
        """Begins a new epoch if the last is in doubt, however long that takes. Raises GuardFailed if it is too late."""
        if self._in_doubt:
            revision = await retry_forever(self._next_revision, max_pause=0.2)
            if not revision:
                self.identity.ended.set()
                raise GuardFailed("The epoch key is gone.")
            self._enter(revision)
            self._in_doubt = False

    async def _next_revision(self) -> int:
        # Guarded, so that an attempt which arrives late cannot end the epoch that a later one began.
        try:
            return await self._store.commit([self._bump], [self._guard])
        except GuardFailed:
            # Only this host writes the key: either an earlier attempt was applied, or the lease is gone.
            return await self._later_revision()

    async def _later_revision(self) -> int:
        (page,) = await self._store.read([Range(self._guard.key)])
        return page.items[0].revision if page.items and page.items[0].revision > self._guard.revision else 0

    def _enter(self, revision: int) -> None:
        self._guard = Guard(self._guard.key, revision)
        self.epoch = f"{encode_segment(self.identity.id).decode()}.{revision}"
