"""The latest heartbeat of each worker. It is kept only in memory, so a new owner learns of a worker at its next one."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from temporalio.api.enums.v1 import WorkerStatus
from temporalio.api.worker.v1 import WorkerHeartbeat
from temporalio.api.workflowservice import v1 as api

from perdure_protocol.calls import workers
from perdure_protocol.conversions import set_time
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import NotFound
from perdure_protocol.limits import MIB
from perdure_protocol.util.clock import Clock

SILENCE_SECONDS = 300
# All of a namespace's heartbeats must fit in one reply.
NAMESPACE_BYTES = 8 * MIB
TOTAL_BYTES = 64 * MIB
# About what Python needs for an entry, besides its heartbeat.
_ENTRY_BYTES = 400


class _Entry(NamedTuple):
    seen_at: float
    heartbeat: bytes


@dataclass
class _Namespace:
    # By worker instance key, the longest silent first.
    entries: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    size: int = 0


class WorkerRegistry:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._time = asyncio.get_running_loop().time
        self._namespaces: dict[str, _Namespace] = {}
        self._size = 0

    def register(self, handlers: Handlers) -> None:
        handlers.add(workers.RECORD_HEARTBEAT, self._record)
        handlers.add(workers.DESCRIBE, self._describe)
        handlers.add(workers.LIST, self._list)

    def forget_silent(self) -> None:
        long_ago = self._time() - SILENCE_SECONDS
        for id, namespace in list(self._namespaces.items()):
            for key in [key for key, entry in namespace.entries.items() if entry.seen_at < long_ago]:
                self._forget(id, key)

    async def _record(self, request: api.RecordWorkerHeartbeatRequest) -> api.RecordWorkerHeartbeatResponse:
        for heartbeat in request.worker_heartbeat:
            self._forget(request.namespace, heartbeat.worker_instance_key)
            if heartbeat.status != WorkerStatus.WORKER_STATUS_SHUTDOWN:
                self._add(request.namespace, heartbeat)
        return api.RecordWorkerHeartbeatResponse()

    async def _describe(self, request: api.DescribeWorkerRequest) -> api.DescribeWorkerResponse:
        entry = self._entries(request.namespace).get(request.worker_instance_key)
        if entry is None:
            raise NotFound(f"Worker {request.worker_instance_key} has sent no heartbeat lately.")
        response = api.DescribeWorkerResponse()
        response.worker_info.worker_heartbeat.MergeFromString(entry.heartbeat)
        return response

    async def _list(self, request: api.ListWorkersRequest) -> api.ListWorkersResponse:
        """All of the namespace's workers. Frontend filters and pages them."""
        response = api.ListWorkersResponse()
        for entry in self._entries(request.namespace).values():
            response.workers_info.add().worker_heartbeat.MergeFromString(entry.heartbeat)
        return response

    def _entries(self, id: str) -> dict[str, _Entry]:
        return self._namespaces[id].entries if id in self._namespaces else {}

    def _add(self, id: str, heartbeat: WorkerHeartbeat) -> None:
        if not heartbeat.HasField("heartbeat_time"):
            set_time(heartbeat.heartbeat_time, self._clock.now())
        namespace = self._namespaces.setdefault(id, _Namespace())
        entry = namespace.entries[heartbeat.worker_instance_key] = _Entry(self._time(), heartbeat.SerializeToString())
        self._count(namespace, _size_of(entry))
        while namespace.size > NAMESPACE_BYTES:
            self._forget_longest_silent(id)
        while self._size > TOTAL_BYTES:
            # The largest namespace pays, so that it cannot push out the others' workers.
            self._forget_longest_silent(max(self._namespaces, key=lambda each: self._namespaces[each].size))

    def _forget_longest_silent(self, id: str) -> None:
        self._forget(id, next(iter(self._entries(id))))

    def _forget(self, id: str, key: str) -> None:
        if entry := self._entries(id).pop(key, None):
            self._count(self._namespaces[id], -_size_of(entry))
            if not self._entries(id):
                del self._namespaces[id]

    def _count(self, namespace: _Namespace, size: int) -> None:
        namespace.size += size
        self._size += size


def _size_of(entry: _Entry) -> int:
    return len(entry.heartbeat) + _ENTRY_BYTES
