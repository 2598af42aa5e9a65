"""Listing and counting a task queue's tasks: from the cached runs, and from the indexes of passivated runs."""

import heapq
from collections import Counter

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import transfer
from perdure_controller.machine.transfer import QueueKey
from perdure_controller.shard.checkpoint import dispatch_order
from perdure_controller.storage import backlog_index
from perdure_protocol.proto.repair_pb2 import ListTaskQueuesRequest, ListTaskQueuesResponse
from perdure_protocol.proto.roles_pb2 import ListBacklogRequest, ListBacklogResponse, Task

_MAX_QUEUES = 1000


async def list_backlog(context: HandlerContext, request: ListBacklogRequest) -> ListBacklogResponse:
    """A limit of 0 asks only for counts, which cover all deployment versions and sticky queues."""
    wanted, counting = QueueKey.of(request.partition), not request.limit
    tasks: list[Task] = []
    total = 0
    started: Counter[tuple[QueueKey, bool]] = Counter()
    for cached in context.runs.in_memory():
        run = cached.run
        if run.task is None and not run.activities and not run.operations:
            continue
        found = [
            task
            for queue, task in context.version_router.waiting(run)
            if (_whole_queue(queue, run.options.task_queue.name) if counting else queue) == wanted
        ]
        tasks += found
        if not cached.passivated:
            total += len(found)
            if counting:
                started.update(transfer.running(run))
    running, watching = started[wanted, False], started[wanted, True]
    if request.include_stored:
        stored = await backlog_index.read(context.store.reader, wanted, request.limit)
        tasks += stored.tasks
        total += stored.total
        running += stored.running
        watching += stored.watching
    first = heapq.nsmallest(request.limit, tasks, key=dispatch_order)
    return ListBacklogResponse(tasks=first, total=total, running=running, watching=watching)


async def list_queues(context: HandlerContext, request: ListTaskQueuesRequest) -> ListTaskQueuesResponse:
    names = {
        queue.task_queue
        for cached in context.runs.in_memory()
        for queue, _ in transfer.waiting(cached.run)
        if queue.namespace == request.namespace and not queue.sticky
    }
    async for name in backlog_index.task_queues(context.store.reader, request.namespace):
        names.add(name)
        if len(names) >= _MAX_QUEUES:
            break
    return ListTaskQueuesResponse(task_queues=sorted(names))


def _whole_queue(queue: QueueKey, workflow_queue: str) -> QueueKey:
    return QueueKey(queue.namespace, workflow_queue if queue.sticky else queue.task_queue, queue.kind)
