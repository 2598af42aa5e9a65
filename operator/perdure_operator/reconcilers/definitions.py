"""Reconciles WorkflowDefinitions: validates each, and publishes it for clients that start it by name."""

import json

from perdure_model.definition import DefinitionSpec, referenced_definitions
from perdure_model.presentation.status import StatusSummary
from perdure_model.resources.kinds import DEFINITION
from perdure_model.resources.validation import InvalidResource, check_in_thread
from perdure_operator.kube.api import Resource, ResourceKey
from perdure_operator.reconcilers.context import ReconcilerContext
from perdure_operator.reconcilers.start_request import descendants
from perdure_operator.reconcilers.status import StopReconcile
from perdure_protocol.calls.resources import PUBLISH_DEFINITION
from perdure_protocol.proto.resources_pb2 import PublishDefinitionRequest


class DefinitionReconciler:
    def __init__(self, context: ReconcilerContext) -> None:
        self._context = context
        self._cache = context.cache
        # The definitions that refer to others, and so must be validated again when one of those may have changed.
        self._parents: dict[ResourceKey, None] = {}
        self.queue = context.queue_for(DEFINITION, self._reconcile)
        context.on_definition_change(self._changed)

    def _changed(self, namespace: str | None) -> None:
        for parent in self._parents:
            if namespace in (None, parent.namespace):
                self.queue.add(parent)

    async def _reconcile(self, key: ResourceKey) -> None:
        self._parents.pop(key, None)
        # Bypasses the cache, where a stale list can put back a deleted resource.
        resource = await self._cache.fetch(DEFINITION, key)
        request = PublishDefinitionRequest(namespace=key.namespace, name=key.name)
        if resource is None or resource.deleting:
            await self._context.engine.call(PUBLISH_DEFINITION, request)
            if resource:
                await self._cache.remove_finalizer(resource)
            return
        resource = await self._cache.add_finalizer(resource)
        # An invalid definition is published too, so that a start is refused and does not run the old steps.
        request.definition.spec = json.dumps(resource.spec, sort_keys=True).encode()
        await self._context.ensure_namespace(key.namespace)
        await self._context.engine.call(PUBLISH_DEFINITION, request)
        await self._context.report(resource, await self._validate(resource), {})

    async def _validate(self, resource: Resource) -> StatusSummary:
        try:
            spec = await check_in_thread(DefinitionSpec, resource.spec)
            if referenced_definitions(spec):
                self._parents[resource.key] = None
            await descendants(self._cache, resource.key.namespace, spec)
        except InvalidResource as invalid:
            return StatusSummary(None, "InvalidSpec", str(invalid), stalled=True)
        except StopReconcile as stop:
            return stop.summary
        return StatusSummary(None, "Valid", "The definition can run.", ready=True)
