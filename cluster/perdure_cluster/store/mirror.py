"""An in-memory cache of the keys under a prefix. It never shows a partial listing, and never an older value again."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from perdure_cluster.store.interface import Change, Store
from perdure_cluster.store.list_watch import list_and_watch

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Subscribers:
    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] = []

    def add(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def notify(self) -> None:
        for callback in self._callbacks:
            try:
                callback()
            except Exception:
                log.exception("A subscriber failed")


class Mirror(Generic[Value]):
    def __init__(self, store: Store, prefix: bytes, decode: Callable[[bytes], Value]) -> None:
        self.values: dict[bytes, Value] = {}
        self.subscribers = Subscribers()
        self.listed = asyncio.Event()
        self._store = store
        self._prefix = prefix
        self._decode = decode
        # The latest known state of each key. A deletion is remembered until a listing at a later revision.
        self._known: dict[bytes, Change] = {}
        self._listing: dict[bytes, Change] | None = None
        self._watched_revision = 0

    async def run(self) -> None:
        await list_and_watch(self._store, self._prefix, self)

    def learn(self, change: Change) -> None:
        """Records a key's value at a revision, from a read or write that may be ahead of the watch."""
        # Reads of names that never existed must not fill memory.
        if change.value is None and change.key not in self._known:
            return
        if change.revision > self._watched_revision and self._apply(change):
            self.subscribers.notify()

    def reset(self) -> None:
        self._listing = {}

    def changed(self, changes: list[Change]) -> None:
        if self._listing is not None:
            self._listing.update((change.key, change) for change in changes)
            return
        self._watched_revision = changes[-1].revision
        if self._apply_all(changes):
            self.subscribers.notify()

    def synced(self, revision: int) -> None:
        listing, self._listing = self._listing or {}, None
        if revision < self._watched_revision:
            # The store was restored from a backup, so its revisions begin again.
            self._known = {key: change._replace(revision=0) for key, change in self._known.items()}
        self._watched_revision = revision
        changes = [Change(key, None, revision) for key in self._known if key not in listing]
        changes += [Change(key, value, max(written, revision)) for key, value, written in listing.values()]
        has_changed = self._apply_all(changes)
        self._known = {key: last for key, last in self._known.items() if key in self.values or last.revision > revision}
        if has_changed or not self.listed.is_set():
            self.listed.set()
            self.subscribers.notify()

    def _apply_all(self, changes: list[Change]) -> bool:
        results = [self._apply(change) for change in changes]
        return any(results)

    def _apply(self, change: Change) -> bool:
        """Returns whether the key's value changed."""
        _, before, as_of = self._known.get(change.key) or (change.key, None, 0)
        if change.revision <= as_of:
            return False
        if change.value != before:
            if change.value is None:
                del self.values[change.key]
            else:
                self.values[change.key] = self._decode(change.value)
        self._known[change.key] = change
        return change.value != before
