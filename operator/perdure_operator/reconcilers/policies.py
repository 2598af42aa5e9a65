"""Reconciles WorkflowPolicies and WorkflowAccessPolicies: copies each into the engine."""

from perdure_model.presentation.status import StatusSummary
from perdure_model.resources.kinds import ResourceKind
from perdure_model.resources.policy import SPECS, policy_request
from perdure_model.resources.validation import InvalidResource, parse
from perdure_operator.kube.api import ResourceKey
from perdure_operator.kube.work_queue import WorkQueue
from perdure_operator.reconcilers.context import ReconcilerContext
from perdure_protocol.calls.admin import SET_POLICY
from perdure_protocol.errors import InvalidArgument


class PolicyReconciler:
    """A finalizer keeps a deleted policy until the engine has dropped it, however long the operator is down."""

    def __init__(self, context: ReconcilerContext, kind: ResourceKind) -> None:
        self._context = context
        self._cache = context.cache
        self._kind = kind
        self.queue = WorkQueue(kind.name, self._reconcile, context.background)
        self._cache.add_event_handler(kind, lambda resource: self.queue.add(resource.key))

    async def _reconcile(self, key: ResourceKey) -> None:
        engine, kind = self._context.engine, self._kind.name
        # Bypasses the cache, where a stale list can put back a deleted resource.
        resource = await self._cache.fetch(self._kind, key)
        await self._context.namespaces.ensure(key.namespace)
        if resource is None or resource.deleting:
            await engine.call(SET_POLICY, policy_request(kind, *key, None))
            if resource:
                await self._cache.remove_finalizer(resource)
            return
        resource = await self._cache.add_finalizer(resource)
        try:
            await engine.call(SET_POLICY, policy_request(kind, *key, parse(SPECS[kind], resource.spec)))
            summary = StatusSummary(None, "Applied", "The engine applies the policy.", ready=True)
        except (InvalidResource, InvalidArgument) as invalid:
            message = f"Its last valid form, if any, still holds. {invalid}"
            summary = StatusSummary(None, "InvalidSpec", message, stalled=True)
        await self._context.status_writer.write(resource, summary, {})
