"""Reconciles WorkflowPolicies and WorkflowAccessPolicies: copies each into the engine."""

from perdure_model.presentation.status import StatusSummary, failed_status
from perdure_model.resources.kinds import ResourceKind
from perdure_model.resources.policy import SPECS, policy_request
from perdure_model.resources.validation import InvalidResource, parse
from perdure_operator.kube.api import ResourceKey
from perdure_operator.reconcilers.context import ReconcilerContext
from perdure_protocol.calls.admin import SET_POLICY
from perdure_protocol.errors import InvalidArgument


async def reconcile_policy(context: ReconcilerContext, kind: ResourceKind, key: ResourceKey) -> None:
    """A finalizer keeps a deleted policy until the engine has dropped it, however long the operator is down."""
    # Bypasses the cache, where a stale list can put back a deleted resource.
    resource = await context.cache.fetch(kind, key)
    await context.ensure_namespace(key.namespace)
    if resource is None or resource.deleting:
        await context.engine.call(SET_POLICY, policy_request(kind.name, *key, None))
        if resource:
            await context.cache.remove_finalizer(resource)
        return
    resource = await context.cache.add_finalizer(resource)
    try:
        await context.engine.call(SET_POLICY, policy_request(kind.name, *key, parse(SPECS[kind.name], resource.spec)))
        summary = StatusSummary(None, "Applied", "The engine applies the policy.", ready=True)
    except (InvalidResource, InvalidArgument) as invalid:
        summary = failed_status("InvalidSpec", f"Its last valid form, if any, still holds. {invalid}")
    await context.report(resource, summary, {})
