"""A copy in memory of a few keys, which is always whole and never goes back in time."""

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
        # The latest that is known of each key. Deletions stay until a listing has passed them.
        self._known: dict[bytes, Change] = {}
        self._listing: dict[bytes, Change] | None = None
        self._followed_to = 0

    async def run(self) -> None:
        await list_and_watch(self._store, self._prefix, self)

    def learn(self, fact: Change) -> None:
        """Takes what a key held at a revision, from a read or write that may be ahead of the watch."""
        # Reads of names that never existed must not fill memory.
        if fact.value is None and fact.key not in self._known:
            return
        if fact.revision > self._followed_to and self._apply(fact):
            self.subscribers.notify()

    def reset(self) -> None:
        self._listing = {}

    def changed(self, changes: list[Change]) -> None:
        if self._listing is not None:
            self._listing.update((change.key, change) for change in changes)
            return
        self._followed_to = changes[-1].revision
        if sum(map(self._apply, changes)):
            self.subscribers.notify()

    def synced(self, revision: int) -> None:
        listing, self._listing = self._listing or {}, None
        if revision < self._followed_to:
            # The store was restored from a backup, so its revisions begin again.
            self._known = {key: fact._replace(revision=0) for key, fact in self._known.items()}
        self._followed_to = revision
        facts = [Change(key, None, revision) for key in self._known if key not in listing]
        facts += [Change(key, value, max(written, revision)) for key, value, written in listing.values()]
        differences = sum(map(self._apply, facts))
        self._known = {key: fact for key, fact in self._known.items() if key in self.values or fact.revision > revision}
        if differences or not self.listed.is_set():
            self.listed.set()
            self.subscribers.notify()

    def _apply(self, fact: Change) -> bool:
        """Whether the key's value changed."""
        _, before, as_of = self._known.get(fact.key) or (fact.key, None, 0)
        if fact.revision <= as_of:
            return False
        if fact.value != before:
            if fact.value is None:
                del self.values[fact.key]
            else:
                self.values[fact.key] = self._decode(fact.value)
        self._known[fact.key] = fact
        return fact.value != before
