"""What all reconcilers share."""

from collections.abc import Callable

from perdure_model.presentation.status import StatusSummary
from perdure_model.resources.kinds import DEFINITION, ResourceKind
from perdure_operator.kube.api import Json, Resource, ResourceApi, ResourceKey
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.kube.work_queue import Reconcile, WorkQueue
from perdure_operator.reconcilers.namespaces import register_namespace
from perdure_operator.reconcilers.status import with_conditions
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.util.background import Background
from perdure_protocol.util.clock import Clock
from perdure_protocol.util.units import SECOND

# Someone may delete the engine's namespace while Kubernetes' still has resources.
_REGISTRATION_LASTS = 10 * SECOND


class ReconcilerContext:
    def __init__(self, engine: Endpoint, api: ResourceApi, clock: Clock) -> None:
        self.engine = engine
        self.clock = clock
        self.cache = ResourceCache(api)
        self.background = Background()
        # When each namespace was last registered.
        self._registered_at: dict[str, int] = {}

    def queue_for(self, kind: ResourceKind, reconcile: Reconcile) -> WorkQueue:
        """A work queue that receives the key of each resource of this kind that changes."""
        queue = WorkQueue(kind.name, reconcile, self.background)
        self.cache.add_event_handler(kind, lambda resource: queue.add(resource.key))
        return queue

    def on_definition_change(self, handler: Callable[[str | None], None]) -> None:
        """The handler is given the namespace that the change concerns, or None if the definition is or was shared."""
        shared: set[ResourceKey] = set()

        def changed(definition: Resource) -> None:
            was_shared = definition.key in shared
            shared.discard(definition.key)
            if definition.spec.get("shared"):
                shared.add(definition.key)
            handler(None if was_shared or definition.key in shared else definition.key.namespace)

        self.cache.add_event_handler(DEFINITION, changed)

    async def ensure_namespace(self, namespace: str) -> None:
        if self.clock.now() - self._registered_at.get(namespace, 0) > _REGISTRATION_LASTS:
            await register_namespace(self.engine, namespace)
            self._registered_at[namespace] = self.clock.now()

    async def report(self, resource: Resource, summary: StatusSummary, fields: Json, **conditions: bool) -> Resource:
        """Writes the status if it has changed, with an Event when the resource fails or stalls."""
        status = with_conditions(resource, summary, fields, self.clock.now(), **conditions)
        written = await self.cache.write_status(resource, status)
        if summary.stalled and resource.condition("Stalled").get("reason") != summary.reason:
            await self.cache.api.warn(written, summary.reason, written.condition("Stalled")["message"])
        return written
