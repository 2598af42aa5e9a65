"""The calls on workers. Matching keeps their heartbeats, and Frontend checks, filters and pages them."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from temporalio.api.enums.v1 import WorkerStatus, WorkflowExecutionStatus
from temporalio.api.worker.v1 import WorkerHeartbeat, WorkerListInfo
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.database.query_pool import QueryPool
from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_operator.frontend.paging import PAGE_BYTES, page_size
from perdure_operator.frontend.visibility import in_memory
from perdure_protocol import calls
from perdure_protocol.calls import workers
from perdure_protocol.conversions import convert
from perdure_protocol.endpoint import Call, Handlers, Response, Routes
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.search_attributes import DATETIME, KEYWORD, payload_of
from perdure_protocol.validation import check_name

HEARTBEAT_BYTES = 32 << 10
_MAX_SECONDS = 2**33
_STATUS_NAMES = {
    number: name.removeprefix("WORKER_STATUS_").title().replace("_", "") for name, number in WorkerStatus.items()
}
# What a filter may name, besides TaskQueue, StartTime and HeartbeatTime.
_KEYWORDS: dict[str, Callable[[WorkerHeartbeat], str]] = {
    "WorkerInstanceKey": lambda worker: worker.worker_instance_key,
    "WorkerIdentity": lambda worker: worker.worker_identity,
    "HostName": lambda worker: worker.host_info.host_name,
    "DeploymentName": lambda worker: worker.deployment_version.deployment_name,
    "BuildId": lambda worker: worker.deployment_version.build_id,
    "SdkName": lambda worker: worker.sdk_name,
    "SdkVersion": lambda worker: worker.sdk_version,
    "WorkerStatus": lambda worker: _STATUS_NAMES.get(worker.status, ""),
}
_FIELDS = {**dict.fromkeys(_KEYWORDS, KEYWORD), "HeartbeatTime": DATETIME}


class WorkerCalls:
    def __init__(self, routes: Routes, namespaces: NamespaceRegistry, queries: QueryPool) -> None:
        self._routes = routes
        self._namespaces = namespaces
        self._queries = queries

    def register(self, handlers: Handlers) -> None:
        """Call this after the handler of ShutdownWorker has been added."""
        handlers.add(workers.RECORD_HEARTBEAT, self._record)
        handlers.add(workers.DESCRIBE, self._describe)
        handlers.add(workers.LIST, self._list)
        handlers.add(workers.COUNT, self._count)
        handlers.add(calls.SHUTDOWN_WORKER, partial(self._shut_down, handlers.handler(calls.SHUTDOWN_WORKER)))

    async def _record(self, request: api.RecordWorkerHeartbeatRequest) -> api.RecordWorkerHeartbeatResponse:
        for heartbeat in request.worker_heartbeat:
            _check(heartbeat)
        return await self._ask(workers.RECORD_HEARTBEAT, request.namespace, worker_heartbeat=request.worker_heartbeat)

    async def _shut_down(
        self, end_polls: Callable[[Any], Awaitable[api.ShutdownWorkerResponse]], request: api.ShutdownWorkerRequest
    ) -> api.ShutdownWorkerResponse:
        response = await end_polls(request)
        if key := request.worker_heartbeat.worker_instance_key:
            # Whatever status it reports, this is its last heartbeat.
            last = WorkerHeartbeat(worker_instance_key=key, status=WorkerStatus.WORKER_STATUS_SHUTDOWN)
            await self._ask(workers.RECORD_HEARTBEAT, request.namespace, worker_heartbeat=[last])
        return response

    async def _describe(self, request: api.DescribeWorkerRequest) -> api.DescribeWorkerResponse:
        check_name("worker_instance_key", request.worker_instance_key)
        return await self._ask(workers.DESCRIBE, request.namespace, worker_instance_key=request.worker_instance_key)

    async def _list(self, request: api.ListWorkersRequest) -> api.ListWorkersResponse:
        response = api.ListWorkersResponse()
        size, bytes_left = page_size(request.page_size), PAGE_BYTES
        for worker in await self._matching(request.namespace, request.query):
            if worker.worker_instance_key.encode() <= request.next_page_token:
                continue
            # Each is in the reply twice, for older clients and for newer ones.
            bytes_left -= 2 * worker.ByteSize()
            if len(response.workers) == size or bytes_left < 0:
                response.next_page_token = response.workers[-1].worker_instance_key.encode()
                break
            response.workers_info.add(worker_heartbeat=worker)
            response.workers.append(convert(worker, WorkerListInfo))
            response.workers[-1].MergeFrom(convert(worker.host_info, WorkerListInfo))
        return response

    async def _count(self, request: api.CountWorkersRequest) -> api.CountWorkersResponse:
        return api.CountWorkersResponse(count=len(await self._matching(request.namespace, request.query)))

    async def _matching(self, namespace: str, query: str) -> Sequence[WorkerHeartbeat]:
        """In the order of their keys."""
        wanted = in_memory.compile_short_filter(query, _FIELDS, "workers") if query else None
        found = [each.worker_heartbeat for each in (await self._ask(workers.LIST, namespace)).workers_info]
        if wanted:
            keys = await in_memory.matching(self._queries, map(_as_summary, found), wanted)
            found = [worker for worker in found if worker.worker_instance_key in keys]
        return sorted(found, key=lambda worker: worker.worker_instance_key.encode())

    async def _ask(self, call: Call[Any, Response], namespace: str, **fields: Any) -> Response:
        id = (await self._namespaces.get(namespace)).id
        owner = self._routes.matching(workers.registry_partition(id))
        return await owner.call(call, call.request(namespace=id, **fields))


def _check(heartbeat: WorkerHeartbeat) -> None:
    check_name("worker_instance_key", heartbeat.worker_instance_key)
    if heartbeat.ByteSize() > HEARTBEAT_BYTES:
        raise InvalidArgument(f"A worker's heartbeat has {heartbeat.ByteSize()} bytes; the limit is {HEARTBEAT_BYTES}.")
    # One worker's wrong time must not break the lists of all.
    for time in (heartbeat.start_time, heartbeat.heartbeat_time):
        if not (0 <= time.seconds < _MAX_SECONDS and 0 <= time.nanos < 10**9):
            raise InvalidArgument("A worker's heartbeat has a time that is out of range.")


def _as_summary(worker: WorkerHeartbeat) -> WorkflowExecutionInfo:
    summary = WorkflowExecutionInfo(
        status=WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING,
        task_queue=worker.task_queue,
        start_time=worker.start_time,
    )
    summary.execution.run_id = worker.worker_instance_key
    attributes = summary.search_attributes.indexed_fields
    attributes["HeartbeatTime"].CopyFrom(payload_of(worker.heartbeat_time.ToDatetime().isoformat(), DATETIME))
    for name, read in _KEYWORDS.items():
        if value := read(worker):
            attributes[name].CopyFrom(payload_of(value, KEYWORD))
    return summary
