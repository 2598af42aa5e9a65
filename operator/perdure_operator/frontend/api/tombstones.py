"""Tombstones record an outcome after its resource and run are gone, so that reapplying the resource runs nothing."""

import asyncio

from perdure_cluster.keys import ROOT, encode_segment
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Delete, Store, prefix_end
from perdure_protocol.calls.resources import FIND_TOMBSTONES, SET_TOMBSTONE
from perdure_protocol.endpoint import Handlers
from perdure_protocol.proto import resources_pb2 as resources

PREFIX = ROOT + b"tombstones/"
# Used instead of a resource's name. It cannot collide with one, since those have no capitals.
_RESERVATION = "RESERVED"


class Tombstones:
    def __init__(self, store: Store) -> None:
        self._store = store

    def register(self, handlers: Handlers) -> None:
        handlers.add(FIND_TOMBSTONES, self._find)
        handlers.add(SET_TOMBSTONE, self._set)

    async def clear(self, namespace: str, workflow_id: str) -> None:
        """Lets a purged workflow run again."""
        prefix = b"%s%s/%s/" % (PREFIX, encode_segment(namespace), encode_segment(workflow_id))
        await self._store.commit([Delete(prefix, prefix_end(prefix))])

    async def _find(self, request: resources.FindTombstonesRequest) -> resources.FindTombstonesResponse:
        documents = self._documents()
        own, reserving = await asyncio.gather(
            documents.get(request.namespace, request.workflow_id, request.name),
            documents.get(request.namespace, request.workflow_id, _RESERVATION),
        )
        return resources.FindTombstonesResponse(own=own, reserving=reserving)

    async def _set(self, request: resources.SetTombstoneRequest) -> resources.SetTombstoneResponse:
        tombstone = request.tombstone if request.HasField("tombstone") else None
        name = _RESERVATION if request.tombstone.reserves_id else request.name
        await self._documents().update(request.namespace, request.workflow_id, name, change=lambda _: tombstone)
        return resources.SetTombstoneResponse()

    def _documents(self) -> DocumentStore[resources.Tombstone]:
        # A new DocumentStore each time, since it caches what it reads and the number of tombstones is unbounded.
        return DocumentStore(self._store, PREFIX, resources.Tombstone)
