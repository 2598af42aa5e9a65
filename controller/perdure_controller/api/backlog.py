"""What waits on task queues, and what runs: from the runs in memory, and from the indexes of those that rest."""

import heapq

from perdure_cluster.keys import decode_segment, encode_segment
from perdure_cluster.store.interface import prefix_range
from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import transfer
from perdure_controller.machine.transfer import QueueKey
from perdure_controller.storage.index_scan import first_of_each
from perdure_controller.storage.layout import BACKLOG, backlog_prefix, running_prefix
from perdure_protocol.conversions import priority_key
from perdure_protocol.proto.records_pb2 import BacklogEntry
from perdure_protocol.proto.repair_pb2 import ListTaskQueuesRequest, ListTaskQueuesResponse
from perdure_protocol.proto.roles_pb2 import ListBacklogRequest, ListBacklogResponse, Task

# Beyond these, an index entry is counted as one task.
_COUNTED_ENTRIES = 200
_MAX_QUEUES = 1000


async def list_backlog(context: HandlerContext, request: ListBacklogRequest) -> ListBacklogResponse:
    """With a limit of 0 it only counts, and then over all deployment versions and sticky queues."""
    wanted, counting = QueueKey.of(request.partition), not request.limit
    tasks: list[Task] = []
    total = running = 0
    for cached in context.runs.cache.cached_runs:
        run = cached.run
        if run.task is None and not run.activities:
            continue
        found = [
            task
            for queue, task in context.version_router.waiting(run)
            if (_whole(queue, run.options.task_queue.name) if counting else queue) == wanted
        ]
        tasks += found
        if not cached.passivated:
            total += len(found)
            running += sum(queue == wanted for queue in transfer.running(run)) if counting else 0
    if request.include_stored:
        prefix = backlog_prefix(wanted)
        waiting, held = await context.store.reader.read(
            prefix_range(prefix[:-1] if counting else prefix, max(request.limit, _COUNTED_ENTRIES)),
            prefix_range(running_prefix(wanted), _COUNTED_ENTRIES),
        )
        stored = [task for item in waiting.items for task in BacklogEntry.FromString(item.value).tasks]
        tasks += stored
        total += waiting.total - len(waiting.items) + len(stored)
        running += held.total - len(held.items) + sum(int(item.value) for item in held.items)
    first = heapq.nsmallest(request.limit, tasks, key=lambda task: (priority_key(task.priority), task.scheduled_at))
    return ListBacklogResponse(tasks=first, total=total, running=running)


async def list_queues(context: HandlerContext, request: ListTaskQueuesRequest) -> ListTaskQueuesResponse:
    names = {
        queue.task_queue
        for cached in context.runs.cache.cached_runs
        for queue, _ in transfer.waiting(cached.run)
        if queue.namespace == request.namespace and not queue.sticky
    }
    prefix = BACKLOG + encode_segment(request.namespace) + b"/"
    async for item in first_of_each(context.store.reader, prefix, 1):
        names.add(decode_segment(item.key[len(prefix) :].partition(b"/")[0]))
        if len(names) >= _MAX_QUEUES:
            break
    return ListTaskQueuesResponse(task_queues=sorted(names))


def _whole(queue: QueueKey, workflow_queue: str) -> QueueKey:
    return QueueKey(queue.namespace, workflow_queue if queue.sticky else queue.task_queue, queue.kind)
