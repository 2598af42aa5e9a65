"""Which partition a poll is for."""

from temporalio.api.enums.v1 import TaskQueueKind, TaskQueueType
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest, PollWorkflowTaskQueueRequest

from perdure_protocol.proto.roles_pb2 import Partition

PollRequest = PollWorkflowTaskQueueRequest | PollActivityTaskQueueRequest


def polled_partition(request: PollRequest) -> Partition:
    for_workflows = isinstance(request, PollWorkflowTaskQueueRequest)
    queue = request.task_queue
    return Partition(
        namespace=request.namespace,
        task_queue=queue.name,
        kind=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW if for_workflows else TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        sticky=for_workflows and queue.kind == TaskQueueKind.TASK_QUEUE_KIND_STICKY,
    )
