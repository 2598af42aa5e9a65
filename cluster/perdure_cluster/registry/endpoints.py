"""The registry of Nexus endpoints, which are stored as documents by name, and the key that signs callback tokens."""

from collections.abc import Callable

from google.protobuf.wrappers_pb2 import BytesValue
from temporalio.api.nexus.v1 import Endpoint, EndpointSpec

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_protocol.conversions import timestamp
from perdure_protocol.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound

_KEY_BYTES = 32


class EndpointRegistry:
    def __init__(self, store: Store, new_id: Callable[[], str], new_secret: Callable[[int], bytes]) -> None:
        self.documents = DocumentStore(store, ROOT + b"endpoints/", Endpoint)
        self._keys = DocumentStore(store, ROOT + b"keys/", BytesValue)
        self._new_id = new_id
        self._new_secret = new_secret
        self._callback_key = b""

    async def callback_key(self) -> bytes:
        """The key is in the store, so that any History host accepts a token that another signed."""
        if not self._callback_key:
            new = BytesValue(value=self._new_secret(_KEY_BYTES))
            stored = await self._keys.update("callbacks", change=lambda old: old or new)
            assert stored
            self._callback_key = stored.value
        return self._callback_key

    async def by_id(self, id: str) -> Endpoint:
        for endpoint in await self.documents.list():
            if endpoint.id == id:
                return endpoint
        raise _not_found(id)

    async def create(self, spec: EndpointSpec, now: int) -> Endpoint:
        endpoint = Endpoint(id=self._new_id(), version=1, spec=spec, created_time=timestamp(now))

        def add(stored: Endpoint | None) -> Endpoint:
            if stored:
                raise AlreadyExists(f"The Nexus endpoint {spec.name} already exists.")
            return endpoint

        # Made first, so that any backup that has an endpoint has the key too.
        await self.callback_key()
        await self.documents.update(spec.name, change=add)
        return endpoint

    async def update(self, id: str, version: int, spec: EndpointSpec, now: int) -> Endpoint:
        endpoint = await self.by_id(id)
        if endpoint.spec.name != spec.name:
            raise InvalidArgument("A Nexus endpoint cannot be renamed. Create another, and then delete this one.")
        endpoint.version = version + 1
        endpoint.spec.CopyFrom(spec)
        endpoint.last_modified_time.CopyFrom(timestamp(now))
        await self._replace(spec.name, id, version, endpoint)
        return endpoint

    async def delete(self, id: str, version: int) -> None:
        await self._replace((await self.by_id(id)).spec.name, id, version, None)

    async def _replace(self, name: str, id: str, version: int, replacement: Endpoint | None) -> None:
        def if_unchanged(stored: Endpoint | None) -> Endpoint | None:
            if stored is None or stored.id != id:
                raise _not_found(id)
            if stored.version != version:
                raise FailedPrecondition(f"The Nexus endpoint {name} is at version {stored.version}, not {version}.")
            return replacement

        await self.documents.update(name, change=if_unchanged)


def _not_found(id: str) -> NotFound:
    return NotFound(f"No Nexus endpoint has the id {id[:100]}.")
