"""The namespaces, kept in the store and followed into each process's memory."""

import re
from collections.abc import Callable
from contextlib import suppress

from temporalio.api.errordetails.v1 import NamespaceAlreadyExistsFailure, NamespaceNotFoundFailure

from perdure_cluster.keys import ROOT, segment
from perdure_cluster.store import Guard, GuardFailed, Put, Range, Store, under
from perdure_protocol.background import repeat
from perdure_protocol.errors import AlreadyExists, InvalidArgument, NotFound
from perdure_protocol.proto.namespace_pb2 import Namespace as Namespace

PREFIX = ROOT + b"namespaces/"
DEFAULT_RETENTION_SECONDS = 7 * 86_400
RECORD_BYTES = 64 << 10

_NAME = re.compile(r"[^\x00-\x1f]{1,255}")


class Namespaces:
    """The messages that it returns are shared: do not change them."""

    def __init__(self, store: Store, new_id: Callable[[], str]) -> None:
        self._store = store
        self._new_id = new_id
        self._cache: dict[str, Namespace] = {}
        self._revisions: dict[str, int] = {}

    async def run(self) -> None:
        """Keeps the cache current."""
        await repeat(self._follow, 0)

    async def _follow(self) -> None:
        [page] = await self._store.read([under(PREFIX)])
        for item in page.items:
            self._remember(item.value, item.revision)
        async for changes in self._store.watch(PREFIX, page.revision):
            for change in changes:
                if change.value is not None:
                    self._remember(change.value, change.revision)

    def cached(self, name: str) -> Namespace | None:
        return self._cache.get(name)

    async def get(self, name: str) -> Namespace:
        return self._cache.get(name) or await self.refresh(name)

    async def refresh(self, name: str) -> Namespace:
        [page] = await self._store.read([Range(_key(name))])
        if not page.items:
            raise NotFound(f"Namespace {name} is not found.", NamespaceNotFoundFailure(namespace=name))
        return self._remember(page.items[0].value, page.items[0].revision)

    async def all(self) -> list[Namespace]:
        """In the order of their names."""
        [page] = await self._store.read([under(PREFIX)])
        return sorted((self._remember(item.value, item.revision) for item in page.items), key=lambda each: each.name)

    async def ensure(self, name: str) -> Namespace:
        """Creates the namespace, with defaults, unless it exists."""
        with suppress(NotFound):
            return await self.get(name)
        with suppress(AlreadyExists):
            return await self.create(Namespace(name=name))
        return await self.refresh(name)

    async def create(self, wanted: Namespace) -> Namespace:
        namespace = Namespace(id=self._new_id(), retention={"seconds": DEFAULT_RETENTION_SECONDS})
        namespace.MergeFrom(wanted)
        try:
            return await self._write(namespace, 0)
        except GuardFailed:
            raise AlreadyExists(f"Namespace {wanted.name} already exists.", NamespaceAlreadyExistsFailure()) from None

    async def update(self, name: str, change: Callable[[Namespace], None]) -> Namespace:
        """Applies the change to the latest version, again if another writer comes between."""
        while True:
            namespace = Namespace()
            namespace.CopyFrom(await self.refresh(name))
            change(namespace)
            with suppress(GuardFailed):
                return await self._write(namespace, self._revisions[name])

    async def _write(self, namespace: Namespace, over_revision: int) -> Namespace:
        key, value = _key(namespace.name), namespace.SerializeToString(deterministic=True)
        if len(value) > RECORD_BYTES:
            raise InvalidArgument(f"A namespace's description and data must fit in {RECORD_BYTES} bytes.")
        return self._remember(value, await self._store.commit([Put(key, value)], [Guard(key, over_revision)]))

    def _remember(self, value: bytes, revision: int) -> Namespace:
        namespace = Namespace.FromString(value)
        # Reads and the watch overtake each other.
        if revision > self._revisions.get(namespace.name, 0):
            self._cache[namespace.name] = namespace
            self._revisions[namespace.name] = revision
        return self._cache[namespace.name]


def _key(name: str) -> bytes:
    if not _NAME.fullmatch(name):
        raise InvalidArgument("A namespace's name must have 1 to 255 printable characters.")
    return PREFIX + segment(name)
