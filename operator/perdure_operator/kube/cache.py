"""The latest known version of each resource that may still need work, like the store of a client-go informer."""

from collections.abc import Awaitable, Callable, Sequence

from perdure_model.resources.kinds import KINDS, ResourceKind
from perdure_operator.kube.api import FINALIZER, STALE_ERRORS, Json, Resource, ResourceApi, ResourceKey

# Called with a resource that was added, updated or deleted.
EventHandler = Callable[[Resource], None]


class ResourceCache:
    """Writes go through the cache, so that a reconciler never acts on a version older than its own last write."""

    def __init__(self, api: ResourceApi) -> None:
        self.api = api
        self._resources: dict[ResourceKind, dict[ResourceKey, Resource]] = {kind: {} for kind in KINDS.values()}
        self._handlers: dict[ResourceKind, list[EventHandler]] = {kind: [] for kind in KINDS.values()}

    def add_event_handler(self, kind: ResourceKind, handler: EventHandler) -> None:
        self._handlers[kind].append(handler)

    def get(self, kind: ResourceKind, key: ResourceKey) -> Resource | None:
        return self._resources[kind].get(key)

    def list(self, kind: ResourceKind, namespace: str | None = None) -> Sequence[Resource]:
        return [each for key, each in self._resources[kind].items() if namespace in (None, key.namespace)]

    def upsert(self, resource: Resource) -> Resource:
        cached = self.get(resource.kind, resource.key)
        if cached is None or cached.version < resource.version:
            self._resources[resource.kind][resource.key] = resource
            self._notify(resource)
        return resource

    def remove(self, resource: Resource) -> None:
        cached = self.get(resource.kind, resource.key)
        if cached is not None and cached.uid == resource.uid:
            self.evict(cached)
            self._notify(cached)

    def evict(self, resource: Resource) -> None:
        """Drops a resource that needs no more work, without notifying the handlers. Its next change adds it again."""
        if self.get(resource.kind, resource.key) is resource:
            del self._resources[resource.kind][resource.key]

    async def fetch(self, kind: ResourceKind, key: ResourceKey) -> Resource | None:
        """Reads the resource from the API server, and updates the cache."""
        cached = self.get(kind, key)
        fresh = await self.api.get(kind, key)
        if fresh is None:
            if cached:
                self.remove(cached)
            return None
        if cached and cached.version > fresh.version:
            # The cluster was restored from a backup.
            self.evict(cached)
        return self.upsert(fresh)

    async def resync(self, kind: ResourceKind, unfinished: Awaitable[Sequence[Resource]]) -> None:
        """Corrects what a watch has missed, from a list of the kind's unfinished resources."""
        expected = [each.key for each in self.list(kind) if not each.finished]
        listed = {self.upsert(each).key for each in await unfinished}
        for key in expected:
            cached = self.get(kind, key)
            if key not in listed and cached and not cached.finished:
                await self.fetch(kind, key)

    async def write_status(self, resource: Resource, status: Json) -> Resource:
        if status == resource.status:
            return resource
        return await self._write(resource, self.api.write_status(resource, status))

    async def add_finalizer(self, resource: Resource) -> Resource:
        if resource.has_finalizer:
            return resource
        finalizers = [*resource.metadata.get("finalizers", ()), FINALIZER]
        return await self._write(resource, self.api.write_finalizers(resource, finalizers))

    async def remove_finalizer(self, resource: Resource) -> Resource:
        if not resource.has_finalizer:
            return resource
        finalizers = [each for each in resource.metadata["finalizers"] if each != FINALIZER]
        written = await self._write(resource, self.api.write_finalizers(resource, finalizers))
        if resource.deleting and not finalizers:
            self.remove(written)
        return written

    async def delete(self, resource: Resource) -> None:
        async def send_delete() -> Resource:
            await self.api.delete(resource)
            return resource

        self.remove(await self._write(resource, send_delete()))

    async def _write(self, resource: Resource, write: Awaitable[Resource]) -> Resource:
        try:
            return self.upsert(await write)
        except STALE_ERRORS:
            await self.fetch(resource.kind, resource.key)
            raise

    def _notify(self, resource: Resource) -> None:
        for handler in self._handlers[resource.kind]:
            handler(resource)
