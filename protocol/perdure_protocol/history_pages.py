"""Reads a run's history through the API, page by page."""

from collections.abc import AsyncIterator

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest

from perdure_protocol import calls
from perdure_protocol.endpoint import Endpoint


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
