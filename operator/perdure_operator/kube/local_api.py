"""`ResourceApi` in memory, so that `perdure run` can use the operator's reconcilers with no cluster."""

import itertools
import uuid
from collections.abc import Callable

from perdure_model.resources.common import API_VERSION
from perdure_model.resources.kinds import ResourceKind
from perdure_model.resources.manifests import Manifest
from perdure_operator.kube.api import RUN_ID_ANNOTATION, Json, Resource, ResourceConflict, ResourceKey
from perdure_protocol.conversions import time_text
from perdure_protocol.util.clock import Clock


class LocalApi:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.listeners: list[Callable[[Resource], object]] = []
        self._resources: dict[tuple[ResourceKind, ResourceKey], Resource] = {}
        self._versions = itertools.count(1)

    async def apply(self, manifest: Manifest) -> Resource:
        metadata = manifest.metadata.to_manifest()
        metadata.setdefault("name", f"{manifest.metadata.generate_name}{uuid.uuid4().hex[:5]}")
        # The annotation names a run in the cluster that the manifest was copied from.
        metadata["annotations"].pop(RUN_ID_ANNOTATION, None)
        body = {"apiVersion": API_VERSION, "metadata": metadata, "spec": manifest.raw_spec}
        return await self.create(manifest.kind, body)

    def edit(self, kind: ResourceKind, key: ResourceKey, **spec: object) -> Resource:
        resource = self._resources[kind, key]
        metadata = resource.metadata | {"generation": resource.generation + 1}
        return self._store(kind, resource.body | {"metadata": metadata, "spec": resource.spec | spec})

    async def get(self, kind: ResourceKind, key: ResourceKey) -> Resource | None:
        return self._resources.get((kind, key))

    async def list_unfinished(self, kind: ResourceKind, namespace: str, *, only_new: bool) -> list[Resource]:
        listed = (each for each in self._resources.values() if (each.kind, each.key.namespace) == (kind, namespace))
        if only_new:
            return [each for each in listed if "phase" not in each.status]
        return [each for each in listed if not each.finished]

    async def create(self, kind: ResourceKind, body: Json) -> Resource:
        if (kind, Resource(kind, body).key) in self._resources:
            raise ResourceConflict
        assigned = {"uid": str(uuid.uuid4()), "generation": 1, "creationTimestamp": time_text(self._clock.now())}
        return self._store(kind, body | {"metadata": body["metadata"] | assigned})

    async def write_status(self, resource: Resource, status: Json) -> Resource:
        return self._replace(resource, {"status": status})

    async def write_finalizers(self, resource: Resource, finalizers: list[str]) -> Resource:
        return self._replace(resource, {"metadata": resource.metadata | {"finalizers": finalizers}})

    async def delete(self, resource: Resource) -> None:
        """Does nothing: `perdure run` has yet to print the resource's outcome."""

    async def is_namespace_terminating(self, namespace: str) -> bool:
        return False

    async def warn(self, resource: Resource, reason: str, message: str) -> None:
        """Does nothing: the resource's status has the same message."""

    def _replace(self, resource: Resource, parts: Json) -> Resource:
        if self._resources[resource.kind, resource.key] is not resource:
            raise ResourceConflict
        return self._store(resource.kind, resource.body | parts)

    def _store(self, kind: ResourceKind, body: Json) -> Resource:
        metadata = body["metadata"] | {"resourceVersion": str(next(self._versions))}
        resource = Resource(kind, body | {"metadata": metadata})
        self._resources[kind, resource.key] = resource
        for listener in self.listeners:
            listener(resource)
        return resource
