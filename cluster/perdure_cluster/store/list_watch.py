"""Keeps up with all the keys under a prefix."""

import asyncio
import contextlib
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from typing import Protocol

from perdure_cluster.store.interface import Change, Store, prefix_range
from perdure_cluster.store.reader import read_pages
from perdure_protocol.util.background import run_forever

# A watch can stall unseen, so the keys are listed again: less often when there are many, to bound the cost.
RELIST_SECONDS = 10.0
_RELIST_SECONDS_PER_KEY = 0.05

Pace = Callable[[], Awaitable[object]]


class WatchHandler(Protocol):
    def reset(self) -> None:
        """A listing begins. It may be cut short by another."""

    def changed(self, changes: list[Change]) -> None:
        """Listed items, or after `synced` what has changed since. No key ever goes back to an older value."""

    def synced(self, revision: int) -> None:
        """The listing is complete, and no older than this revision."""


async def list_and_watch(store: Store, prefix: bytes, follower: WatchHandler, pace: Pace | None = None) -> None:
    """Runs until cancelled. `pace` is awaited after each listed page, so that a slow follower can hold the next."""
    await run_forever(lambda: _list_and_watch_once(store, prefix, follower, pace), 0)


async def _list_and_watch_once(store: Store, prefix: bytes, follower: WatchHandler, pace: Pace | None) -> None:
    revisions: list[int] = []
    last_keys: list[bytes] = []
    listed = 0
    async for page in read_pages(store, prefix_range(prefix)):
        if not revisions:
            follower.reset()
        revisions.append(page.revision)
        listed += len(page.items)
        if len(page.items) < page.total:
            last_keys.append(page.items[-1].key)
        if page.items:
            follower.changed(list(map(Change._make, page.items)))
        if pace:
            await pace()
    follower.synced(revisions[0])

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(RELIST_SECONDS + listed * _RELIST_SECONDS_PER_KEY):
            async for changes in store.watch(prefix, revisions[0]):
                if changes[0].revision <= revisions[-1]:
                    # Later pages were read later, and show some of these already.
                    changes = [each for each in changes if each.revision > revisions[bisect_left(last_keys, each.key)]]
                if changes:
                    follower.changed(changes)
