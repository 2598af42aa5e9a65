"""Hosts that own shards and do nothing else, and a store that can be made to misbehave."""

import asyncio

from perdure_cluster.ownership.membership import Membership
from perdure_cluster.ownership.shards import ShardOwnership
from perdure_cluster.store.interface import Range
from perdure_protocol.util.background import Background


class Host:
    def __init__(self, store, name, roles=("history", "matching")):
        self.membership = Membership(store, name, f"{name}:7233", roles)
        self.ownership = ShardOwnership(store, self.membership)
        self.shards = set()
        self.reports = []
        self.background = Background()

    async def __aenter__(self):
        self.background.spawn(self.membership.run())
        self.background.spawn(self.ownership.run(self))
        return self

    async def __aexit__(self, *_):
        await self.background.close()
        assert all(locked for _, _, locked in self.reports)

    async def before_gain(self):
        assert self.ownership.lock.locked()

    async def before_release(self):
        assert self.ownership.lock.locked()

    def gained(self, shards):
        self.shards.update(shards)
        self.reports.append(("gained", shards, self.ownership.lock.locked()))

    def lost(self, shards):
        self.shards.difference_update(shards)
        self.reports.append(("lost", shards, self.ownership.lock.locked()))

    def count(self, kind):
        return sum(len(shards) for each, shards, _ in self.reports if each == kind)

    async def commit(self, *writes):
        async with self.ownership.lock:
            return await self.ownership.commit(writes)


class Intercepted:
    """A store whose methods a test may replace, by assigning to them."""

    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        return getattr(self._store, name)

    def intercept_next_commit(self, replacement):
        """`replacement` is given a function that really sends the commit."""

        async def commit(writes, guards=()):
            del self.commit
            return await replacement(lambda: self._store.commit(writes, guards))

        self.commit = commit

    def silence_watches(self):
        async def watch(prefix, after_revision):
            await asyncio.Event().wait()
            yield

        self.watch = watch


async def value_of(store, key):
    (page,) = await store.read([Range(key)])
    return page.items[0].value if page.items else None
