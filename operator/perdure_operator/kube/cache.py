"""The latest known version of each resource that may still need work."""

from collections.abc import Awaitable, Callable

from perdure_model.resources.kinds import KINDS, ResourceKind
from perdure_operator.kube.api import FINALIZER, ConflictOrNotFound, Json, Resource, ResourceApi, ResourceKey

# Called with a resource that appeared, changed or went.
EventHandler = Callable[[Resource], None]


class ResourceCache:
    """Writes go through it, so that a reconciler never acts on a version older than its own last write."""

    def __init__(self, api: ResourceApi) -> None:
        self.api = api
        self._resources: dict[ResourceKind, dict[ResourceKey, Resource]] = {kind: {} for kind in KINDS.values()}
        self._listeners: dict[ResourceKind, list[EventHandler]] = {kind: [] for kind in KINDS.values()}

    def listen(self, kind: ResourceKind, listener: EventHandler) -> None:
        self._listeners[kind].append(listener)

    def get(self, kind: ResourceKind, key: ResourceKey) -> Resource | None:
        return self._resources[kind].get(key)

    def all(self, kind: ResourceKind, namespace: str | None = None) -> list[Resource]:
        return [each for key, each in self._resources[kind].items() if namespace in (None, key.namespace)]

    def upsert(self, resource: Resource) -> Resource:
        known = self.get(resource.kind, resource.key)
        if known is None or known.version < resource.version:
            self._resources[resource.kind][resource.key] = resource
            self._tell(resource)
        return resource

    def remove(self, resource: Resource) -> None:
        known = self.get(resource.kind, resource.key)
        if known is not None and known.uid == resource.uid:
            self.forget(known)
            self._tell(known)

    def forget(self, resource: Resource) -> None:
        """Frees one that needs no more work. Its next change brings it back."""
        if self.get(resource.kind, resource.key) is resource:
            del self._resources[resource.kind][resource.key]

    async def fetch(self, kind: ResourceKind, key: ResourceKey) -> Resource | None:
        """From the API server."""
        known = self.get(kind, key)
        fresh = await self.api.get(kind, key)
        if fresh is None:
            if known:
                self.remove(known)
            return None
        if known and known.version > fresh.version:
            # The cluster was restored from a backup.
            self.forget(known)
        return self.upsert(fresh)

    async def write_status(self, resource: Resource, status: Json) -> Resource:
        if status == resource.status:
            return resource
        return await self._write(resource, self.api.write_status(resource, status))

    async def add_finalizer(self, resource: Resource) -> Resource:
        """Adds our finalizer."""
        if resource.has_finalizer:
            return resource
        finalizers = [*resource.metadata.get("finalizers", ()), FINALIZER]
        return await self._write(resource, self.api.write_finalizers(resource, finalizers))

    async def remove_finalizer(self, resource: Resource) -> Resource:
        """Removes our finalizer."""
        if not resource.has_finalizer:
            return resource
        finalizers = [each for each in resource.metadata["finalizers"] if each != FINALIZER]
        released = await self._write(resource, self.api.write_finalizers(resource, finalizers))
        if resource.deleting and not finalizers:
            self.remove(released)
        return released

    async def delete(self, resource: Resource) -> None:
        async def deleted() -> Resource:
            await self.api.delete(resource)
            return resource

        self.remove(await self._write(resource, deleted()))

    async def _write(self, resource: Resource, write: Awaitable[Resource]) -> Resource:
        try:
            return self.upsert(await write)
        except ConflictOrNotFound:
            await self.fetch(resource.kind, resource.key)
            raise

    def _tell(self, resource: Resource) -> None:
        for listener in self._listeners[resource.kind]:
            listener(resource)
