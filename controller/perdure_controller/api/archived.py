"""Listing the runs of one workflow id that are in the archive."""

import contextlib

from temporalio.api.workflowservice.v1 import ListArchivedWorkflowExecutionsResponse

from perdure_controller.api.context import HandlerContext
from perdure_controller.shard.checkpoint import listed_summary
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.repair_pb2 import ListArchivedRunsRequest
from perdure_protocol.summaries import with_implied_fields

# Each run is loaded to be listed, and its summary may have 100 KiB.
_MAX_PAGE_RUNS = 20


async def list_archived(
    context: HandlerContext, request: ListArchivedRunsRequest
) -> ListArchivedWorkflowExecutionsResponse:
    if context.store.archive is None:
        raise InvalidArgument("The server has no archive. Start it with --archive.")
    size, token = min(request.page_size, _MAX_PAGE_RUNS), request.next_page_token
    every = await context.purger.run_ids(request.namespace, request.workflow_id)
    rest = sorted((id for id in every if not token or id.encode() < token), reverse=True)
    response = ListArchivedWorkflowExecutionsResponse()
    for run_id in rest[:size]:
        with contextlib.suppress(NotFound):
            cached = await context.runs.find(request.namespace, request.workflow_id, run_id, allow_corrupt=True)
            if cached.archived:
                response.executions.append(with_implied_fields(listed_summary(cached.run)))
    if len(rest) > size:
        response.next_page_token = rest[size - 1].encode()
    return response
