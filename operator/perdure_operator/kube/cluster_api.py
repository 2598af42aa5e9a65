"""`ResourceApi` on a Kubernetes API server."""

import logging
import re
from itertools import takewhile

from perdure_model.resources.common import API_VERSION
from perdure_model.resources.kinds import ResourceKind
from perdure_model.resources.nulls import with_applied_nulls
from perdure_operator.kube.api import IDENTITY, ApiError, Json, Resource, ResourceKey
from perdure_operator.kube.client import KubeClient
from perdure_protocol.conversions import time_text
from perdure_protocol.util.clock import Clock
from perdure_protocol.util.units import SECOND

log = logging.getLogger(__name__)

# Events are rate-limited: the cluster's etcd keeps each for an hour, and a schedule can skip a run every second.
_MIN_EVENT_INTERVAL = 60 * SECOND


def to_resource(kind: ResourceKind, body: Json) -> Resource:
    """Drops managedFields and kubectl's last-applied annotation, which are large and not needed afterwards."""
    metadata = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    annotations = metadata["annotations"] = dict(metadata.get("annotations", {}))
    last_applied = annotations.pop("kubectl.kubernetes.io/last-applied-configuration", "")
    applied = with_applied_nulls(body, last_applied)
    return Resource(kind, body | {"metadata": metadata}, None if applied is body else applied.get("spec"))


class ClusterApi:
    def __init__(self, client: KubeClient, clock: Clock) -> None:
        self._client = client
        self._clock = clock
        # When each resource last had an Event with each reason, oldest first.
        self._last_event_at: dict[tuple[str, str], int] = {}

    async def get(self, kind: ResourceKind, key: ResourceKey) -> Resource | None:
        # The name and the namespace may come from a user's spec, so an invalid one must not reach the URL path.
        if not all(re.fullmatch("[a-z0-9][-a-z0-9.]*", part) for part in key):
            return None
        body = await self._client.get_or_none(_path(kind, *key))
        return None if body is None else to_resource(kind, body)

    async def list_unfinished(self, kind: ResourceKind, namespace: str, *, only_new: bool) -> list[Resource]:
        return await self._list(kind, _path(kind, namespace), {"fieldSelector": "status.phase="} if only_new else {})

    async def list_all_unfinished(self, kind: ResourceKind) -> list[Resource]:
        """Lists all namespaces from the API server's watch cache, which is cheap but may be stale."""
        return await self._list(kind, f"/apis/{API_VERSION}/{kind.plural}", {"resourceVersion": "0"})

    async def _list(self, kind: ResourceKind, path: str, query: dict[str, str]) -> list[Resource]:
        selector = ",".join(f"status.phase!={phase}" for phase in kind.final_phases)
        listed = await self._client.request("GET", path, query={"fieldSelector": selector} | query)
        return [to_resource(kind, body) for body in listed["items"]]

    async def create(self, kind: ResourceKind, body: Json) -> Resource:
        return to_resource(kind, await self._client.request("POST", _path(kind, body["metadata"]["namespace"]), body))

    async def write_status(self, resource: Resource, status: Json) -> Resource:
        # Not a merge patch, which could neither drop a field nor keep a null in the result.
        metadata = {"name": resource.key.name, **_preconditions(resource)}
        body = {"apiVersion": API_VERSION, "kind": resource.kind.name, "metadata": metadata, "status": status}
        return to_resource(resource.kind, await self._write("PUT", resource, body, "/status"))

    async def write_finalizers(self, resource: Resource, finalizers: list[str]) -> Resource:
        patch = {"metadata": {"finalizers": finalizers, "resourceVersion": str(resource.version)}}
        return to_resource(resource.kind, await self._write("PATCH", resource, patch))

    async def delete(self, resource: Resource) -> None:
        await self._write("DELETE", resource, {"preconditions": _preconditions(resource)})

    async def _write(self, method: str, resource: Resource, body: Json, subresource: str = "") -> Json:
        return await self._client.request(method, _path(resource.kind, *resource.key) + subresource, body)

    async def is_namespace_terminating(self, namespace: str) -> bool:
        return "deletionTimestamp" in (await self._client.request("GET", f"/api/v1/namespaces/{namespace}"))["metadata"]

    async def warn(self, resource: Resource, reason: str, message: str) -> None:
        if self._is_repeat(resource, reason):
            return
        namespace, name = resource.key
        now = time_text(self._clock.now())
        event = {
            "metadata": {"generateName": f"{name[:200].rstrip('.')}-"},
            "involvedObject": resource.reference() | {"namespace": namespace},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": IDENTITY},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._client.request("POST", f"/api/v1/namespaces/{namespace}/events", event)
        except ApiError as error:
            # A terminating namespace accepts no new Events.
            log.log(logging.DEBUG if resource.deleting else logging.WARNING, "Could not record an Event: %s", error)

    def _is_repeat(self, resource: Resource, reason: str) -> bool:
        now = self._clock.now()
        cutoff = now - _MIN_EVENT_INTERVAL
        for expired in list(takewhile(lambda each: self._last_event_at[each] <= cutoff, self._last_event_at)):
            del self._last_event_at[expired]
        repeat = (resource.uid, reason) in self._last_event_at
        self._last_event_at.setdefault((resource.uid, reason), now)
        return repeat


def _path(kind: ResourceKind, namespace: str, name: str = "") -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/{kind.plural}/{name}".rstrip("/")


def _preconditions(resource: Resource) -> Json:
    return {"uid": resource.uid, "resourceVersion": str(resource.version)}
