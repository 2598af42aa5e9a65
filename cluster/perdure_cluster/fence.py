"""A host's epoch key, which every one of its transactions compares."""

import contextlib
from collections.abc import Sequence

from perdure_cluster.keys import ROOT, segment
from perdure_cluster.membership import Identity
from perdure_cluster.store import Guard, GuardFailed, Put, Range, Store, StoreUnavailable, Write
from perdure_protocol.background import persist

EPOCHS = ROOT + b"epochs/"


class Fence:
    """For one caller at a time. The key is on the host's lease, so its transactions fail once the lease is gone."""

    def __init__(self, store: Store, identity: Identity) -> None:
        self.identity = identity
        self.epoch = ""
        self._store = store
        self._guard = Guard(EPOCHS + segment(identity.id), 0)
        self._bump = Put(self._guard.key, b"", identity.lease.id)
        # A write under the current epoch may yet be applied, or there is no epoch yet.
        self._in_doubt = True

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = (), *, bump: bool = False) -> int:
        """Raises StoreUnavailable only once the writes either have been applied or never can be."""
        await self.settle()
        # Stays set if the caller is cancelled.
        self._in_doubt = bool(writes)
        try:
            revision = await self._store.commit([*writes, self._bump] if bump else writes, [self._guard, *guards])
        except StoreUnavailable:
            # The outcome stays unknown even if the lease turns out to be gone.
            with contextlib.suppress(GuardFailed):
                await self.settle()
            raise
        except Exception:
            # Refused for good, though a full store may have taken the bump first.
            self._in_doubt = bump
            raise
        self._in_doubt = False
        if bump:
            self._enter(revision)
        return revision

    async def settle(self) -> None:
        """Begins a new epoch if the last is in doubt, however long that takes. Raises GuardFailed if it is too late."""
        if self._in_doubt:
            revision = await persist(self._next_revision, longest_pause=0.2)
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
            (page,) = await self._store.read([Range(self._guard.key)])
            return page.items[0].revision if page.items and page.items[0].revision > self._guard.revision else 0

    def _enter(self, revision: int) -> None:
        self._guard = Guard(self._guard.key, revision)
        self.epoch = f"{segment(self.identity.id).decode()}.{revision}"
