"""A reset or a rerun reads its source's inherited signals again, so the runs that hold them must still be stored."""

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest

from perdure_controller.api.context import HandlerContext
from perdure_protocol import calls
from perdure_protocol.errors import FailedPrecondition, NotFound
from perdure_protocol.signal_backlog import read_backlog


async def check_backlog_is_stored(context: HandlerContext, namespace: str, first_event: HistoryEvent) -> None:
    ranges = read_backlog(first_event.workflow_execution_started_event_attributes.header)
    for workflow_id, run_id in dict.fromkeys((each.workflow_id, each.run_id) for each in ranges):
        request = DescribeWorkflowExecutionRequest(namespace=namespace)
        request.execution.workflow_id, request.execution.run_id = workflow_id, run_id
        try:
            await context.routes.history(namespace, workflow_id).call(calls.DESCRIBE, request)
        except NotFound:
            raise FailedPrecondition(
                f"The run began with unread signals from run {run_id}, which has expired or been purged. "
                "A copy of it would lose them."
            ) from None
