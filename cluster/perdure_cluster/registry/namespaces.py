"""The registry of namespaces, which are stored as documents and cached in each process."""

import re
from collections.abc import Callable

from google.protobuf.duration_pb2 import Duration
from temporalio.api.errordetails.v1 import NamespaceAlreadyExistsFailure, NamespaceNotFoundFailure

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_protocol.errors import AlreadyExists, InvalidArgument, NotFound
from perdure_protocol.proto.namespace_pb2 import Namespace as Namespace
from perdure_protocol.util.promise import Miss

DEFAULT_RETENTION = Duration(seconds=7 * 86_400)
RECORD_BYTES = 64 << 10

_NAME = re.compile(r"[^\x00-\x1f]{1,255}")


class NamespaceRegistry:
    """The returned messages are shared: do not modify them."""

    def __init__(self, store: Store, new_id: Callable[[], str]) -> None:
        self._documents = DocumentStore(store, ROOT + b"namespaces/", Namespace)
        self._new_id = new_id
        self._by_name: dict[str, Namespace] = {}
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
        return sorted(await self._documents.list(), key=lambda namespace: namespace.name)

    async def ensure(self, name: str) -> Namespace:
        """Creates the namespace, with defaults, unless it exists."""
        if cached := self.cached(name):
            return cached
        return await self._write(name, lambda stored: stored or self._with_defaults(Namespace(name=name)))

    async def create(self, wanted: Namespace) -> Namespace:
        def add(stored: Namespace | None) -> Namespace:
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

    def _index(self) -> None:
        self._by_name = {namespace.name: namespace for namespace in self._documents.cached_all()}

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
    return namespace


def _valid_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidArgument("A namespace's name must have 1 to 255 printable characters.")
    return name
