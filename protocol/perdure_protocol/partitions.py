"""Task queue partitions: which one a poll is for, and how to list its backlog."""

import asyncio

from temporalio.api.enums.v1 import TaskQueueKind, TaskQueueType
from temporalio.api.workflowservice.v1 import (
    PollActivityTaskQueueRequest,
    PollNexusTaskQueueRequest,
    PollWorkflowTaskQueueRequest,
)

from perdure_protocol import calls
from perdure_protocol.conversions import priority_key
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import Unavailable
from perdure_protocol.proto.roles_pb2 import ListBacklogRequest, ListBacklogResponse, Partition

# Looking up a protobuf enum value takes a microsecond, so hot paths use these constants.
WORKFLOW = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
ACTIVITY = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
NEXUS = TaskQueueType.TASK_QUEUE_TYPE_NEXUS
STICKY = TaskQueueKind.TASK_QUEUE_KIND_STICKY

PollRequest = PollWorkflowTaskQueueRequest | PollActivityTaskQueueRequest | PollNexusTaskQueueRequest

_POLLED_KINDS = {
    PollWorkflowTaskQueueRequest: WORKFLOW,
    PollActivityTaskQueueRequest: ACTIVITY,
    PollNexusTaskQueueRequest: NEXUS,
}


def polled_partition(request: PollRequest) -> Partition:
    kind, queue = _POLLED_KINDS[type(request)], request.task_queue
    return Partition(
        namespace=request.namespace,
        task_queue=queue.name,
        kind=kind,
        sticky=kind == WORKFLOW and queue.kind == STICKY,
    )


async def list_backlog(routes: Routes, partition: Partition, limit: int) -> ListBacklogResponse:
    """Merges the backlogs that all the History hosts have for a partition, most urgent first."""
    requests = (
        host.call(calls.LIST_BACKLOG, ListBacklogRequest(partition=partition, limit=limit, include_stored=number == 0))
        for number, host in enumerate(routes.history_hosts())
    )
    answers = await asyncio.gather(*requests)
    if not answers:
        raise Unavailable("No History host is up.")
    tasks = sorted(
        (task for answer in answers for task in answer.tasks),
        key=lambda task: (priority_key(task.priority), task.scheduled_at),
    )
    return ListBacklogResponse(
        tasks=tasks[:limit],
        total=sum(answer.total for answer in answers),
        running=sum(answer.running for answer in answers),
    )
