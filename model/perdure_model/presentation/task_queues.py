"""A namespace's task queues, with their backlogs and workers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from temporalio.api.enums.v1 import DescribeTaskQueueMode, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue, TaskQueueStats
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from perdure_protocol import calls
from perdure_protocol.conversions import nanos
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.proto.repair_pb2 import GetDemandRequest, ListTaskQueuesRequest

TASK_QUEUE_TYPES = {
    "workflow": TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    "activity": TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
}
_DESCRIBE_CONCURRENCY = 10


@dataclass
class QueueWorker:
    identity: str
    # The kinds of task that the worker polls for.
    kinds: list[str]
    build: str
    last_seen: int = 0


@dataclass(frozen=True)
class QueueView:
    name: str
    # By the kind of task.
    stats: dict[str, TaskQueueStats]
    running: int
    # The workers that have polled in the last five minutes and have not shut down.
    workers: list[QueueWorker]

    @property
    def backlog(self) -> int:
        return sum(each.approximate_backlog_count for each in self.stats.values())

    @property
    def oldest(self) -> int:
        """The age of the oldest task in the backlog, in nanoseconds."""
        return max(nanos(each.approximate_backlog_age) for each in self.stats.values())

    @property
    def unserved(self) -> bool:
        """Whether some kind of task has a backlog that no worker polls for."""
        served = {kind for worker in self.workers for kind in worker.kinds}
        return any(stats.approximate_backlog_count and kind not in served for kind, stats in self.stats.items())


async def queue_names(engine: Endpoint, namespace: str) -> list[str]:
    return list((await engine.call(calls.LIST_TASK_QUEUES, ListTaskQueuesRequest(namespace=namespace))).task_queues)


async def describe_queues(engine: Endpoint, namespace: str, names: Sequence[str]) -> list[QueueView]:
    views: list[QueueView] = []
    for start in range(0, len(names), _DESCRIBE_CONCURRENCY):
        batch = names[start : start + _DESCRIBE_CONCURRENCY]
        views += await asyncio.gather(*(_describe(engine, namespace, name) for name in batch))
    return views


async def _describe(engine: Endpoint, namespace: str, name: str) -> QueueView:
    request = DescribeTaskQueueRequest(
        namespace=namespace,
        task_queue=TaskQueue(name=name),
        api_mode=DescribeTaskQueueMode.DESCRIBE_TASK_QUEUE_MODE_ENHANCED,
        report_pollers=True,
        report_stats=True,
    )
    by_type = (await engine.call(calls.DESCRIBE_TASK_QUEUE, request)).versions_info[""].types_info
    demand = await engine.call(calls.GET_DEMAND, GetDemandRequest(namespace=namespace, task_queue=name))
    workers: dict[str, QueueWorker] = {}
    for kind, number in TASK_QUEUE_TYPES.items():
        for poller in by_type[number].pollers:
            found = QueueWorker(poller.identity, [], poller.deployment_options.build_id)
            worker = workers.setdefault(poller.identity, found)
            worker.kinds.append(kind)
            worker.last_seen = max(worker.last_seen, nanos(poller.last_access_time))
    stats = {kind: by_type[number].stats for kind, number in TASK_QUEUE_TYPES.items()}
    return QueueView(name, stats, demand.running, [workers[identity] for identity in sorted(workers)])
