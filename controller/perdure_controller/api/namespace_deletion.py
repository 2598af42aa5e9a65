"""What each host does for the one that empties a deleted namespace; see `queues/namespace_deletion.py`."""

import contextlib
import itertools

from temporalio.api.workflowservice.v1 import DeleteScheduleRequest

from perdure_controller.api import removal
from perdure_controller.api.context import HandlerContext
from perdure_protocol.calls.schedules import DELETE_SCHEDULE
from perdure_protocol.conversions import convert
from perdure_protocol.errors import NotFound
from perdure_protocol.proto import namespace_pb2 as messages
from perdure_protocol.proto.repair_pb2 import PurgeRequest

_MAX_LISTED_IDS = 1000


async def list_cached(
    context: HandlerContext, request: messages.ListCachedWorkflowsRequest
) -> messages.ListCachedWorkflowsResponse:
    await context.namespaces.check_deleting(request.namespace, request.namespace_id)
    cache = context.runs.cache
    return messages.ListCachedWorkflowsResponse(
        workflow_ids=itertools.islice(cache.workflow_ids(request.namespace), _MAX_LISTED_IDS),
        owned_shards=filter(cache.owns, range(context.runs.tuning.shards)),
    )


async def remove(
    context: HandlerContext, request: messages.RemoveFromNamespaceRequest
) -> messages.RemoveFromNamespaceResponse:
    await context.namespaces.check_deleting(request.namespace, request.namespace_id)
    if request.HasField("workflow_id"):
        await removal.purge(context, convert(request, PurgeRequest, force=True))
    else:
        owner = context.routes.history(request.namespace, request.schedule_id)
        with contextlib.suppress(NotFound):
            await owner.call(DELETE_SCHEDULE, convert(request, DeleteScheduleRequest))
    return messages.RemoveFromNamespaceResponse()
