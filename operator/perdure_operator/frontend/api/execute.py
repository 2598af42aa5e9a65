"""A start and a short wait for its result in one call, which is all that a quick workflow needs."""

import asyncio

from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_protocol import calls
from perdure_protocol.conversions import close_event_request
from perdure_protocol.endpoint import Endpoint, deadline, time_left
from perdure_protocol.errors import CallError
from perdure_protocol.proto.worker_pb2 import ExecuteResponse

# The long poll waits half of this. It is short because the caller learns that the start is durable only afterwards.
_RESULT_DEADLINE_SECONDS = 1


async def execute(frontend: Endpoint, request: StartWorkflowExecutionRequest) -> ExecuteResponse:
    """Makes the two ordinary calls, so that the namespace's policies apply to each."""
    run_id = (await frontend.call(calls.START, request)).run_id
    before = deadline.set(asyncio.get_running_loop().time() + time_left(_RESULT_DEADLINE_SECONDS))
    try:
        reply = await frontend.call(
            calls.GET_HISTORY, close_event_request(request.namespace, request.workflow_id, run_id)
        )
    except CallError:
        # The start has succeeded, and the caller gets this error again when it asks for the result.
        return ExecuteResponse(run_id=run_id)
    finally:
        deadline.reset(before)
    events = reply.history.events
    return ExecuteResponse(run_id=run_id, close_event=events[0] if events else None)
