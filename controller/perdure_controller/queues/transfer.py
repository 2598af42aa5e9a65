"""Offers waiting tasks to Matching.

An offer is only a hint, so it goes before its commit and may be lost or repeated. An offered task reaches a worker only
once History has committed its start.
"""

# Otherwise each call would evaluate the annotations of its nested functions.
from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterable

from perdure_controller.machine import transfer, workflow_tasks
from perdure_controller.machine.state import Run
from perdure_controller.machine.transfer import QueueKey
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_controller.shard.version_router import VersionRouter
from perdure_protocol import calls
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import CallError
from perdure_protocol.proto.roles_pb2 import OfferTasksRequest, OfferTasksResponse, Task
from perdure_protocol.util.background import Background
from perdure_protocol.util.promise import attempt, log_unexpected

_TASKS_PER_OFFER = 2000


class TransferQueue:
    def __init__(
        self,
        runs: Runs,
        version_router: VersionRouter,
        routes: Routes,
        background: Background,
        on_backlog: Callable[[int], None],
    ) -> None:
        self._runs = runs
        self._version_router = version_router
        self._routes = routes
        self._background = background
        self._on_backlog = on_backlog
        self._loop = asyncio.get_running_loop()
        self._unsent: dict[QueueKey, list[Task]] = {}

    def offer_new(self, cached: CachedRun) -> None:
        if transfer.has_new_tasks(cached.run):
            self._offer(cached.run, transfer.newly_waiting(cached.run))

    def offer_all(self, cached: CachedRun) -> None:
        if not cached.passivated:
            self._offer(cached.run, transfer.waiting(cached.run))

    def _offer(self, run: Run, tasks: Iterable[tuple[QueueKey, Task]]) -> None:
        for queue, task in self._version_router.route(run, tasks):
            batch = self._unsent.get(queue)
            if batch is None or len(batch) >= _TASKS_PER_OFFER:
                batch = self._unsent[queue] = []
                # After the handler, whose further transitions must be in the task too.
                self._loop.call_soon(self._send, queue, batch, context=contextvars.Context())
            batch.append(task)

    def _send(self, queue: QueueKey, tasks: list[Task]) -> None:
        def answered(response: OfferTasksResponse) -> None:
            self._on_backlog(response.waiting)
            if response.abandoned:
                for task in tasks:
                    self._background.spawn(self._clear_sticky(queue, task))

        if self._unsent.get(queue) is tasks:
            del self._unsent[queue]
        request = OfferTasksRequest(partition=queue.partition(), tasks=tasks)
        # If the offer is lost, the partition's next owner asks for its backlog, and a sticky task times out.
        owner = self._routes.matching(request.partition)
        attempt(owner.call, calls.OFFER_TASKS, request).then(answered, log_unexpected)

    async def _clear_sticky(self, queue: QueueKey, task: Task) -> None:
        with contextlib.suppress(CallError):
            await self._runs.update(queue.namespace, task.workflow_id, task.run_id, workflow_tasks.clear_sticky)
