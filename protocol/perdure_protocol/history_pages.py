"""Reads a run's history through the API, page by page."""

from collections.abc import AsyncIterator

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest

from perdure_protocol import calls
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.proto.records_pb2 import HistoryCursor


def page_token_at(execution: WorkflowExecution, first: int) -> bytes:
    """The token of the page that begins at an event. Temporal's request has no field for the first event to read."""
    return HistoryCursor(run_id=execution.run_id, next_event_id=first).SerializeToString()


async def history_events(
    endpoint: Endpoint, namespace: str, execution: WorkflowExecution, page_token: bytes = b""
) -> AsyncIterator[HistoryEvent]:
    request = GetWorkflowExecutionHistoryRequest(namespace=namespace, execution=execution, next_page_token=page_token)
    while True:
        page = await endpoint.call(calls.GET_HISTORY, request)
        for event in page.history.events:
            yield event
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


async def read_events(
    endpoint: Endpoint, namespace: str, execution: WorkflowExecution, first: int, last: int
) -> list[HistoryEvent]:
    """One page of a run's events: from `first`, and to `last` at most."""
    request = GetWorkflowExecutionHistoryRequest(
        namespace=namespace,
        execution=execution,
        maximum_page_size=max(min(last - first + 1, 1000), 1),
        next_page_token=page_token_at(execution, first),
    )
    page = await endpoint.call(calls.GET_HISTORY, request)
    return [event for event in page.history.events if event.event_id <= last]
