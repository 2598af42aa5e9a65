"""A start and a short wait for its result in one call, which is all that a quick workflow needs."""

import asyncio

from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_protocol import calls
from perdure_protocol.conversions import close_event_request
from perdure_protocol.endpoint import Endpoint, deadline, time_left
from perdure_protocol.errors import CallError
from perdure_protocol.proto.worker_pb2 import ExecuteResponse

# A long poll takes half of so short a time. Until it ends, the caller cannot know that the start is durable.
_SECONDS = 1


async def execute(frontend: Endpoint, request: StartWorkflowExecutionRequest) -> ExecuteResponse:
    """Made of the two ordinary calls, so that each meets the namespace's policies."""
    run_id = (await frontend.call(calls.START, request)).run_id
    before = deadline.set(asyncio.get_running_loop().time() + time_left(_SECONDS))
    try:
        reply = await frontend.call(
            calls.GET_HISTORY, close_event_request(request.namespace, request.workflow_id, run_id)
        )
    except CallError:
        # The start stands, and the caller meets this refusal again when it asks for the result.
        return ExecuteResponse(run_id=run_id)
    finally:
        deadline.reset(before)
    events = reply.history.events
    return ExecuteResponse(run_id=run_id, close_event=events[0] if events else None)
