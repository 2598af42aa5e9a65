"""Reconciles a finished execution: its finalizer, its TTL, and the tombstone that keeps it from running again."""

import json

from perdure_model.presentation.status import failed_status
from perdure_model.resources.kinds import SCHEDULE
from perdure_operator.kube.api import Json, Resource, nanoseconds_at
from perdure_operator.reconcilers.context import ReconcilerContext
from perdure_operator.reconcilers.run_ownership import workflow_id_of
from perdure_operator.reconcilers.status import StopReconcile
from perdure_protocol.calls.resources import FIND_TOMBSTONES, SET_TOMBSTONE
from perdure_protocol.proto.resources_pb2 import FindTombstonesRequest, SetTombstoneRequest, Tombstone
from perdure_protocol.util.units import SECOND


async def restore(context: ReconcilerContext, resource: Resource, spec_hash: str) -> bool:
    """Restores a re-created resource's status from its tombstone. Raises StopReconcile if its id is reserved."""
    namespace, name = resource.key
    request = FindTombstonesRequest(namespace=namespace, workflow_id=workflow_id_of(resource), name=name)
    found = await context.engine.call(FIND_TOMBSTONES, request)
    for tombstone in (found.reserving, found.own):
        if (tombstone.name, tombstone.spec_hash) == (name, spec_hash) and tombstone.status:
            if not tombstone.reserves_id:
                # Deleting the restored resource must delete the tombstone too.
                resource = await context.cache.add_finalizer(resource)
            status = _with_current_generation(json.loads(tombstone.status), resource) | {"restored": True}
            status.pop("specNote", None)
            await context.cache.write_status(resource, status)
            return True
    if found.HasField("reserving"):
        message = (
            f"The workflow id {request.workflow_id} was used by the WorkflowExecution {found.reserving.name}, "
            "whose idReusePolicy allows no other run. Use another id, or purge that workflow."
        )
        raise StopReconcile(failed_status("WorkflowIdUsed", message))
    if found.HasField("own"):
        await _set_tombstone(context, resource, None)
    return False


async def finalize(context: ReconcilerContext, resource: Resource) -> Resource:
    """Removes the finalizer, after reserving the workflow id if the policy asks. The run may still be open."""
    policy = resource.spec.get("idReusePolicy")
    succeeded = resource.status.get("phase") == "Complete"
    if policy == "RejectDuplicate" or (policy == "AllowDuplicateFailedOnly" and succeeded):
        await _set_tombstone(context, resource, _tombstone(resource, reserves_id=True))
    return await context.cache.remove_finalizer(resource)


async def reconcile_finished(context: ReconcilerContext, resource: Resource) -> float | None:
    """Returns the seconds until the resource expires, if it will."""
    restored = resource.status.get("restored", False)
    if resource.has_finalizer and restored:
        if resource.deleting:
            await _set_tombstone(context, resource, None)
            await context.cache.remove_finalizer(resource)
    elif resource.has_finalizer and "runId" in resource.status:
        resource = await finalize(context, resource)
    else:
        resource = await context.cache.remove_finalizer(resource)
    if resource.deleting:
        return None
    resource = await context.cache.write_status(resource, _with_current_generation(resource.status, resource))

    seconds_to_live = resource.spec.get("ttlSecondsAfterFinished")
    if seconds_to_live is None or restored:
        if not resource.owner(SCHEDULE):
            context.cache.evict(resource)
        return None
    # The timestamp is truncated to the second, and the resource must not expire early.
    finished_at = nanoseconds_at(resource.condition(resource.status["phase"])["lastTransitionTime"]) + SECOND
    seconds_left = float(seconds_to_live + (finished_at - context.clock.now()) / SECOND)
    if seconds_left > 0:
        return seconds_left
    # A generated name is never reused, so it needs no tombstone.
    if "generateName" not in resource.metadata:
        await _set_tombstone(context, resource, _tombstone(resource))
    await context.cache.delete(resource)
    return None


async def _set_tombstone(context: ReconcilerContext, resource: Resource, tombstone: Tombstone | None) -> None:
    namespace, name = resource.key
    request = SetTombstoneRequest(
        namespace=namespace, workflow_id=workflow_id_of(resource), name=name, tombstone=tombstone
    )
    await context.engine.call(SET_TOMBSTONE, request)


def _tombstone(resource: Resource, reserves_id: bool = False) -> Tombstone:
    return Tombstone(
        name=resource.key.name,
        spec_hash=resource.status.get("specHash", ""),
        status=json.dumps(resource.status).encode() if resource.finished else b"",
        reserves_id=reserves_id,
    )


def _with_current_generation(status: Json, resource: Resource) -> Json:
    """`kubectl wait` and kstatus ignore conditions that describe an earlier generation."""
    current = {"observedGeneration": resource.generation}
    return status | current | {"conditions": [each | current for each in status["conditions"]]}
