"""Shard ownership: claims and releases this host's shards as membership changes, and fences their writes."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

from perdure_cluster.keys import CLAIMS, LAST_CLAIM, claim_key
from perdure_cluster.ownership.fence import Fence
from perdure_cluster.ownership.leaseless import DeletionsOnly
from perdure_cluster.ownership.membership import Membership
from perdure_cluster.store.interface import (
    BATCH_BYTES,
    BATCH_OPERATIONS,
    Delete,
    Guard,
    GuardFailed,
    Put,
    Store,
    StoreUnavailable,
    Write,
    prefix_range,
)
from perdure_cluster.store.mirror import Mirror
from perdure_protocol.errors import RETRYABLE, Moved
from perdure_protocol.tuning import DEFAULT_TUNING, Tuning
from perdure_protocol.util.background import Background, run_forever

HAND_OVER_SECONDS = 3
_RECHECK_SECONDS = 5
# The limits of a fenced batch, which leave room for the epoch key.
FENCED_OPERATIONS = BATCH_OPERATIONS - 1
FENCED_BYTES = BATCH_BYTES - 1000


class ShardListener(Protocol):
    """Every method is called with `ShardOwnership.lock` held. One that waits is called again if it fails."""

    async def before_gain(self) -> None:
        """Shards have been claimed, and are not served yet."""

    def gained(self, shards: list[int]) -> None: ...

    def lost(self, shards: list[int]) -> None: ...

    async def before_release(self) -> None:
        """Shards are no longer served, and are still claimed."""


class ShardOwnership:
    """Claims share a lease with their owner's epoch key, so a shard is free only once its last owner cannot write."""

    _listener: ShardListener

    def __init__(self, store: Store, membership: Membership, tuning: Tuning = DEFAULT_TUNING) -> None:
        # Held around each batch, so that releases and epoch bumps fall between batches.
        self.lock = asyncio.Lock()
        self._store = store
        self._membership = membership
        self._all_shards = range(tuning.shards)
        self._fence: Fence | None = None
        self._owned: set[int] = set()
        self._leaving = False
        self._needs_rebalance = asyncio.Event()
        self._settled = asyncio.Event()
        self._claims = Mirror(store, CLAIMS, bytes)
        self._claims.subscribers.add(self._needs_rebalance.set)
        membership.subscribe(self._members_changed)

    @property
    def host_id(self) -> str:
        """The id under which this host's commits are fenced. Read it with the lock held."""
        return self._fence.identity.id if self._fence else ""

    @property
    def epoch(self) -> str:
        """Unique to this host's current epoch, and safe in a key. Read it with the lock held."""
        return self._fence.epoch if self._fence else ""

    def owns(self, shard: int) -> bool:
        return shard in self._owned

    async def run(self, listener: ShardListener) -> None:
        self._listener = listener
        background = Background()
        background.spawn(self._claims.run())
        try:
            await run_forever(self._step, 0)
        finally:
            await background.close()

    async def settled(self) -> None:
        """Returns once this host owns exactly the shards that are assigned to it."""
        await self._settled.wait()

    async def commit(self, writes: Sequence[Write]) -> int:
        """One fenced transaction, or with no writes an epoch check. The caller holds the lock.

        After StoreUnavailable or StoreFull the writes may have been applied, but cannot be later: it is safe to reload.
        After Moved they were not applied, and this host has lost all its shards.
        """
        if self._fence is None:
            raise Moved("This host owns no shards.")
        try:
            return await self._fence.commit(writes)
        except GuardFailed:
            self._lose_all()
            raise Moved("This host has lost its shards.") from None
        except StoreUnavailable:
            if self._fence.identity.ended.is_set():
                self._lose_all()
            raise

    async def hand_over(self) -> None:
        """Releases every shard for shutdown. If the store is unavailable, they are freed when the lease expires."""
        self._leaving = True
        with contextlib.suppress(TimeoutError, *RETRYABLE):
            async with asyncio.timeout(HAND_OVER_SECONDS):
                # Withdraw first, so that the next owners are already waiting when the shards are released.
                with contextlib.suppress(*RETRYABLE):
                    await self._membership.withdraw("history")
                async with self.lock:
                    if self._fence:
                        await self._release(self._fence, sorted(self._owned))

    def _members_changed(self) -> None:
        self._settled.clear()
        self._needs_rebalance.set()

    async def _step(self) -> None:
        self._needs_rebalance.clear()
        await self._rebalance()
        try:
            async with asyncio.timeout(_RECHECK_SECONDS):
                await self._needs_rebalance.wait()
        except TimeoutError:
            if self._fence:
                await self._fence.check_not_restored()

    async def _rebalance(self) -> None:
        if self._fence and self._fence.identity.ended.is_set():
            async with self.lock:
                self._lose_all()
        identity = self._membership.identity
        if self._leaving or not identity or identity.ended.is_set() or identity.id not in self._membership.hosts:
            return
        (page,) = await self._store.read([prefix_range(CLAIMS)])
        owners = {int(item.key[len(CLAIMS) :]): item.value.decode() for item in page.items}
        claimed = {shard for shard, owner in owners.items() if owner == identity.id}
        assigned = self._assigned_shards()
        free = assigned - owners.keys()
        if free or claimed != self._owned or claimed - assigned:
            async with self.lock:
                if self._leaving:
                    return
                if identity.ended.is_set() or self._owned - claimed:
                    self._lose_all()
                    return
                fence = self._fence = self._fence or Fence(self._store, identity)
                try:
                    await fence.ensure_epoch()
                except GuardFailed:
                    self._lose_all()
                    return
                await self._release(fence, sorted(claimed - assigned))
                # Earlier claims that were applied although their commit reported an unknown outcome.
                await self._gain(sorted((claimed & assigned) - self._owned))
                await self._claim(fence, sorted(free))
        if identity is self._membership.identity and self._owned == self._assigned_shards():
            self._settled.set()

    def _assigned_shards(self) -> set[int]:
        return {shard for shard in self._all_shards if self._membership.owns("history", str(shard))}

    async def _claim(self, fence: Fence, shards: list[int]) -> None:
        for batch in _batches(shards):
            puts = [Put(claim_key(shard), fence.identity.id.encode(), fence.identity.lease.id) for shard in batch]
            try:
                await fence.commit([*puts, Put(LAST_CLAIM, b"")], [Guard(put.key, 0) for put in puts])
            except GuardFailed:
                # Either another host claimed a shard first, or the fence failed. An empty commit detects the latter.
                await self.commit([])
                raise
            await self._gain(batch)

    async def _release(self, fence: Fence, shards: list[int]) -> None:
        if not shards:
            return
        self._lose([shard for shard in shards if shard in self._owned])
        try:
            await self._listener.before_release()
            for batch in _batches(shards):
                await fence.commit([Delete(claim_key(shard)) for shard in batch], bump=True)
        except (GuardFailed, DeletionsOnly):
            self._lose_all()
            raise

    async def _gain(self, shards: list[int]) -> None:
        if shards:
            await self._listener.before_gain()
            self._owned.update(shards)
            self._listener.gained(shards)

    def _lose(self, shards: list[int]) -> None:
        if shards:
            self._settled.clear()
            self._owned.difference_update(shards)
            self._listener.lost(shards)

    def _lose_all(self) -> None:
        if self._fence:
            # Giving up the lease also deletes any remaining claims.
            self._fence.identity.ended.set()
            self._fence = None
        self._lose(sorted(self._owned))


def _batches(shards: list[int]) -> Iterator[list[int]]:
    size = FENCED_OPERATIONS - 1
    return (shards[start : start + size] for start in range(0, len(shards), size))
