"""Recent changes, kept in memory for watches."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from perdure_cluster.store.interface import Change, Compacted, StoreUnavailable

# Enough to bridge the time between a listing and its watch.
MAX_BUFFERED_BYTES = 32 << 20
_BYTES_PER_CHANGE = 200


class _Watcher:
    def __init__(self, prefix: bytes, after_revision: int) -> None:
        self.prefix = prefix
        self.after_revision = after_revision
        self.unread: list[Change] = []
        self.wake = asyncio.Event()

    def offer(self, changes: list[Change]) -> None:
        wanted = [change for change in changes if change.key.startswith(self.prefix)]
        if wanted and wanted[0].revision > self.after_revision:
            self.unread += wanted
            self.wake.set()


class ChangeFeed:
    def __init__(self, revision: int) -> None:
        self._complete_after = revision
        self._recent: deque[tuple[list[Change], int]] = deque()
        self._bytes = 0
        self._watchers: list[_Watcher] = []
        self._closed = False

    def publish(self, changes: list[Change]) -> None:
        """Publishes the changes of one commit."""
        size = sum([_BYTES_PER_CHANGE + len(key) + len(value or b"") for key, value, _ in changes])
        self._recent.append((changes, size))
        self._bytes += size
        while self._bytes > MAX_BUFFERED_BYTES:
            dropped, size = self._recent.popleft()
            self._bytes -= size
            self._complete_after = dropped[0].revision
        prefixes = tuple([watcher.prefix for watcher in self._watchers])
        if watched := [change for change in changes if change.key.startswith(prefixes)]:
            for watcher in self._watchers:
                watcher.offer(watched)

    async def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        if after_revision < self._complete_after:
            raise Compacted(f"The store has no changes from before revision {self._complete_after}.")
        watcher = _Watcher(prefix, after_revision)
        for changes, _ in self._recent:
            if changes[0].revision > after_revision:
                watcher.offer(changes)
        self._watchers.append(watcher)
        try:
            while not self._closed:
                if watcher.unread:
                    unread, watcher.unread = watcher.unread, []
                    yield unread
                else:
                    watcher.wake.clear()
                    await watcher.wake.wait()
        finally:
            self._watchers.remove(watcher)
        raise StoreUnavailable("The store is closed.")

    def close(self) -> None:
        self._closed = True
        for watcher in self._watchers:
            watcher.wake.set()
