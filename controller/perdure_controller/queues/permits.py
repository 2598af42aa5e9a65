"""Grants permits under concurrency limits to the workflows that have waited longest.

A permit is granted by compare-and-swap, so any host may do it, and two that try at once cannot pass the limit.
"""

import asyncio
import contextlib
import sys
import zlib

from perdure_cluster.keys import decode_segment
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_cluster.store.interface import Delete, Guard, GuardFailed, Put, Range, Store, Write, prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.index_scan import first_of_each
from perdure_controller.storage.layout import GRANTED, GRANTS, HELD, WAITING, lent_permit, limit_key_of, parse_run_name
from perdure_protocol import calls, locks
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import FailedPrecondition, NotFound
from perdure_protocol.proto.roles_pb2 import GrantPermitRequest
from perdure_protocol.util.background import Background, retry_forever

SWEEP_SECONDS = 5
_GRANT_CONCURRENCY = 40
_GRANT_COUNTERS = 64


class ConcurrencyLimiter:
    """A limit key names one limit with one value of its key, or one holder's permit while that may be lent."""

    def __init__(
        self,
        runs: Runs,
        store: Store,
        reader: BatchedReader,
        policies: PolicyRegistry,
        routes: Routes,
        background: Background,
    ) -> None:
        self._runs = runs
        self._store = store
        self._reader = reader
        self._policies = policies
        self._routes = routes
        self._background = background
        # The limit keys being served, and whether each needs another pass.
        self._serving: dict[bytes, bool] = {}

    async def sweep(self) -> None:
        """Finds the grants that a crashed host left undone, or that a changed policy now allows."""
        if self._runs.cache.owns(0):
            for state in (GRANTED, WAITING):
                async for item in first_of_each(self._reader, state, 3):
                    self.enqueue(limit_key_of(item.key[len(state) :]))

    def enqueue(self, limit_key: bytes) -> None:
        if limit_key not in self._serving:
            self._background.spawn(self._serve(limit_key))
        self._serving[limit_key] = True

    async def _serve(self, limit_key: bytes) -> None:
        try:
            while self._serving[limit_key]:
                self._serving[limit_key] = False
                await retry_forever(lambda: self._grant(limit_key))
        finally:
            del self._serving[limit_key]

    async def _grant(self, limit_key: bytes) -> None:
        counter = GRANTS + b"%02d" % (zlib.crc32(limit_key) % _GRANT_COUNTERS)
        waiting, granted, held, grants = await self._reader.read(
            prefix_range(WAITING + limit_key, _GRANT_CONCURRENCY),
            prefix_range(GRANTED + limit_key, _GRANT_CONCURRENCY),
            prefix_range(HELD + limit_key, 1),
            Range(counter),
        )
        limit, chosen = await self._limit(limit_key), []
        for holders, waiter in enumerate(waiting.items, granted.total + held.total):
            if holders >= (locks.limit_of(parse_run_name(waiter.key)[1]) if limit is None else limit):
                break
            chosen.append(waiter)
        permits = [item.key[len(WAITING) :] for item in chosen]
        if chosen:
            writes: list[Write] = [Put(counter, b"")]
            writes += [write for permit in permits for write in (Delete(WAITING + permit), Put(GRANTED + permit, b""))]
            guards = [Guard(item.key, item.revision) for item in chosen]
            guards.append(Guard(counter, grants.items[0].revision if grants.items else 0))
            self._serving[limit_key] = True
            try:
                await self._store.commit(writes, guards)
            except GuardFailed:
                return
        granted_earlier = [item.key[len(GRANTED) :] for item in granted.items]
        await asyncio.gather(*map(self._notify_granted, granted_earlier + permits))

    async def _notify_granted(self, permit: bytes) -> None:
        namespace, workflow_id, _ = parse_run_name(permit)
        request = GrantPermitRequest(namespace=namespace, workflow_id=workflow_id, permit=permit)
        # A workflow that has closed released the permit in the commit that closed it.
        with contextlib.suppress(NotFound, FailedPrecondition):
            await self._routes.history(namespace, workflow_id).call(calls.GRANT_PERMIT, request)

    async def _limit(self, limit_key: bytes) -> int | None:
        """None for a definition's lock, where each waiter has a limit of its own."""
        namespace, name, key = map(decode_segment, limit_key[:-1].split(b"/"))
        if lent := lent_permit(key):
            (lender,) = await self._reader.read(Range(HELD + lent))
            return 1 if lender.items else 0
        if name == locks.LIMIT_NAME:
            return None
        limit = self._policies.rules(namespace).concurrency.get(name)
        return limit.max_running if limit else sys.maxsize
