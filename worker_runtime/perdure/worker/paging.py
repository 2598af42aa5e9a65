"""Splits a workflow task's completion that is too large for one request."""

from collections.abc import Sequence

from temporalio.api.workflowservice.v1 import RespondWorkflowTaskCompletedRequest

from perdure_protocol.limits import MIB
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest

_PAGE_BYTES = 4 * MIB


def pages_of(request: CompleteAndContinueRequest, max_unpaged_bytes: int) -> Sequence[CompleteAndContinueRequest]:
    """The last page carries everything except the commands, the messages and the query results."""
    if request.ByteSize() <= max_unpaged_bytes:
        return (request,)
    whole = request.workflow_task
    pages: list[CompleteAndContinueRequest] = []
    room = 0

    def page_for(size: int) -> RespondWorkflowTaskCompletedRequest:
        nonlocal room
        if size > room:
            page = RespondWorkflowTaskCompletedRequest(
                namespace=whole.namespace, task_token=whole.task_token, intermediate_page=True, page_number=len(pages)
            )
            pages.append(CompleteAndContinueRequest(workflow_task=page))
            room = _PAGE_BYTES
        room -= size
        return pages[-1].workflow_task

    for command in whole.commands:
        page_for(command.ByteSize()).commands.append(command)
    for message in whole.messages:
        page_for(message.ByteSize()).messages.append(message)
    for id, result in whole.query_results.items():
        page_for(result.ByteSize()).query_results[id].CopyFrom(result)
    last = CompleteAndContinueRequest()
    last.CopyFrom(request)
    for field in ("commands", "messages", "query_results"):
        last.workflow_task.ClearField(field)
    last.workflow_task.page_number = len(pages)
    return (*pages, last)
