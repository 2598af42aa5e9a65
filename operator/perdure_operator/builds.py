"""Remembers which builds have served each task queue, so that restarts and rollbacks skip the replay gate."""

from perdure_cluster.documents import Documents
from perdure_cluster.keys import ROOT
from perdure_cluster.store import Store
from perdure_protocol import builds, limits
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto import builds_pb2 as api

_REMEMBERED_PER_QUEUE = 500


def register(handlers: Handlers, store: Store) -> None:
    queues = Documents(store, ROOT + b"builds/", api.ServedBuilds)

    async def find(request: api.FindBuildRequest) -> api.FindBuildResponse:
        served = await queues.get(*_names(request))
        return api.FindBuildResponse(has_served=served is not None and request.build_id in served.build_ids)

    async def record(request: api.RecordBuildRequest) -> api.RecordBuildResponse:
        def add(served: api.ServedBuilds | None) -> api.ServedBuilds:
            ids = dict.fromkeys([*(served.build_ids if served else ()), request.build_id])
            return api.ServedBuilds(build_ids=list(ids)[-_REMEMBERED_PER_QUEUE:])

        await queues.update(*_names(request), change=add)
        return api.RecordBuildResponse()

    handlers.add(builds.FIND_BUILD, find)
    handlers.add(builds.RECORD_BUILD, record)


def _names(request: api.FindBuildRequest | api.RecordBuildRequest) -> tuple[str, str]:
    for field in ("namespace", "task_queue", "build_id"):
        if not 0 < len(getattr(request, field).encode()) <= limits.NAME_BYTES:
            raise InvalidArgument(f"The {field} must have from 1 to {limits.NAME_BYTES} bytes.")
    return request.namespace, request.task_queue
