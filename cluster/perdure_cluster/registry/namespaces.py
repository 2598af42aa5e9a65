"""The registry of namespaces, which are stored as documents and cached in each process."""

import re
from collections.abc import Callable, Iterable

from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import NamespaceState
from temporalio.api.errordetails.v1 import (
    NamespaceAlreadyExistsFailure,
    NamespaceInvalidStateFailure,
    NamespaceNotFoundFailure,
)

from perdure_cluster.keys import ROOT, encode_segment
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Delete, Store, prefix_end
from perdure_protocol.errors import Aborted, AlreadyExists, FailedPrecondition, InvalidArgument, NotFound
from perdure_protocol.proto.namespace_pb2 import Namespace as Namespace
from perdure_protocol.util.promise import Miss

DEFAULT_RETENTION = Duration(seconds=7 * 86_400)
RECORD_BYTES = 64 << 10

_NAME = re.compile(r"[^\x00-\x1f]{1,255}")
# The kinds of document whose keys begin with a namespace's name, and which go when it does.
_DOCUMENTS = (b"batches/", b"builds/", b"definitions/", b"deployments/", b"policies/", b"tombstones/")


class NamespaceRegistry:
    """The returned messages are shared: do not modify them. A namespace that is being deleted counts as absent."""

    def __init__(self, store: Store, new_id: Callable[[], str]) -> None:
        self._documents = DocumentStore(store, ROOT + b"namespaces/", Namespace)
        self._new_id = new_id
        self._by_name: dict[str, Namespace] = {}
        self.being_deleted: list[Namespace] = []
        self._documents.subscribe(self._index)

    async def run(self) -> None:
        """Keeps the cache current."""
        await self._documents.run()

    def cached(self, name: str) -> Namespace | None:
        return self._by_name.get(name)

    def cached_count(self) -> int:
        return len(self._by_name)

    def require(self, name: str) -> Namespace:
        """As `get`, for a plain function. Raises Miss."""
        namespace = self._by_name.get(name)
        if namespace is None:
            raise Miss(lambda: self.refresh(name))
        return namespace

    def cached_all(self) -> list[Namespace]:
        return list(self._by_name.values())

    async def get(self, name: str) -> Namespace:
        return self._by_name.get(name) or await self.refresh(name)

    async def refresh(self, name: str) -> Namespace:
        return _require(name, await self._documents.get(_valid_name(name)))

    async def all(self) -> list[Namespace]:
        """Reads from the store, sorted by name."""
        found = (namespace for namespace in await self._documents.list() if not namespace.deleting)
        return sorted(found, key=lambda namespace: namespace.name)

    async def stored(self, name: str) -> Namespace | None:
        """Reads from the store, and also gives a namespace that is being deleted."""
        return await self._documents.get(_valid_name(name))

    async def of_stored_runs(self, name: str) -> Namespace:
        """Never raises NotFound, so that one namespace's deletion does not stop a sweep over all of them."""
        return self.cached(name) or await self.stored(name) or Namespace(name=name, retention=DEFAULT_RETENTION)

    async def ensure(self, name: str) -> None:
        """Creates the namespace, with defaults, unless its name is taken."""
        if not self.cached(name):
            new = self._with_defaults(Namespace(name=name))
            await self._documents.update(_valid_name(name), change=lambda stored: stored or new)

    async def create(self, wanted: Namespace) -> Namespace:
        def add(stored: Namespace | None) -> Namespace:
            if stored and stored.deleting:
                raise FailedPrecondition(f"Namespace {wanted.name} is still being deleted.")
            if stored:
                raise AlreadyExists(f"Namespace {wanted.name} already exists.", NamespaceAlreadyExistsFailure())
            return self._with_defaults(wanted)

        return await self._write(wanted.name, add)

    async def update(self, name: str, change: Callable[[Namespace], None]) -> Namespace:
        """Applies `change` to the stored namespace, and again if another writer came first."""

        def edit(stored: Namespace | None) -> Namespace:
            namespace = _require(name, stored)
            change(namespace)
            return namespace

        return await self._write(name, edit)

    async def begin_deletion(self, namespace: Namespace) -> None:
        """History then empties the namespace, and calls `finish_deletion`."""

        def mark(stored: Namespace | None) -> Namespace | None:
            if stored and stored.id == namespace.id:
                stored.deleting = True
            return stored

        await self._documents.update(namespace.name, change=mark)

    async def check_deleting(self, name: str, id: str) -> None:
        """The read also updates this host's cache, so it starts no more runs in the namespace."""
        namespace = await self.stored(name)
        if namespace is None or namespace.id != id or not namespace.deleting:
            raise Aborted(f"The deletion of namespace {name} has finished.")

    async def finish_deletion(self, namespace: Namespace, other_roots: Iterable[bytes]) -> None:
        """Frees the name. The same commit deletes the namespace's documents, and its keys under the other roots."""
        roots = [*(ROOT + kind for kind in _DOCUMENTS), *other_roots]
        prefixes = [root + encode_segment(namespace.name) + b"/" for root in roots]
        await self._documents.update(
            namespace.name,
            change=lambda stored: None if stored and stored.id == namespace.id else stored,
            also=[Delete(prefix, prefix_end(prefix)) for prefix in prefixes],
        )

    def _index(self) -> None:
        every = self._documents.cached_all()
        self._by_name = {namespace.name: namespace for namespace in every if not namespace.deleting}
        self.being_deleted = [namespace for namespace in every if namespace.deleting]

    def _with_defaults(self, wanted: Namespace) -> Namespace:
        namespace = Namespace(id=self._new_id(), retention=DEFAULT_RETENTION)
        namespace.MergeFrom(wanted)
        return namespace

    async def _write(self, name: str, change: Callable[[Namespace | None], Namespace]) -> Namespace:
        def bounded(stored: Namespace | None) -> Namespace:
            namespace = change(stored)
            if namespace.ByteSize() > RECORD_BYTES:
                raise InvalidArgument(f"A namespace's description and data must fit in {RECORD_BYTES} bytes.")
            return namespace

        return _require(name, await self._documents.update(_valid_name(name), change=bounded))


def _require(name: str, namespace: Namespace | None) -> Namespace:
    if namespace is None:
        raise NotFound(f"Namespace {name} is not found.", NamespaceNotFoundFailure(namespace=name))
    if namespace.deleting:
        state = NamespaceInvalidStateFailure(namespace=name, state=NamespaceState.NAMESPACE_STATE_DELETED)
        raise NotFound(f"Namespace {name} is being deleted.", NamespaceNotFoundFailure(namespace=name), state)
    return namespace


def _valid_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidArgument("A namespace's name must have 1 to 255 printable characters.")
    return name
