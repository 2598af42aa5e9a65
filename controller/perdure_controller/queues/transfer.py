"""Offers waiting tasks to Matching.

An offer is only a hint, so it goes before its commit and may be lost or repeated. Nothing reaches a worker until
History has committed the start.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from perdure_controller.host.placement import Placement
from perdure_controller.host.residents import Resident
from perdure_controller.host.runs import Runs
from perdure_controller.machine import transfer, workflow_tasks
from perdure_controller.machine.state import Run
from perdure_controller.machine.transfer import Queue
from perdure_protocol import calls
from perdure_protocol.background import Background
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import CallError
from perdure_protocol.proto.roles_pb2 import OfferTasksRequest, Task

_TASKS_PER_OFFER = 2000


class TransferQueue:
    def __init__(
        self,
        runs: Runs,
        placement: Placement,
        routes: Routes,
        background: Background,
        on_backlog: Callable[[int], None],
    ) -> None:
        self._runs = runs
        self._placement = placement
        self._routes = routes
        self._background = background
        self._on_backlog = on_backlog
        self._unsent: dict[Queue, list[Task]] = {}
        runs.on_transition.append(self._offer_new)
        runs.cache.on_loaded.append(self._offer_all)

    def _offer_new(self, resident: Resident) -> None:
        if transfer.has_news(resident.run):
            self._offer(resident.run, transfer.newly_waiting(resident.run))

    def _offer_all(self, resident: Resident) -> None:
        if not resident.resting:
            self._offer(resident.run, transfer.waiting(resident.run))

    def _offer(self, run: Run, tasks: Iterable[tuple[Queue, Task]]) -> None:
        for queue, task in self._placement.place(run, tasks):
            gathering = self._unsent.get(queue)
            if gathering is None or len(gathering) >= _TASKS_PER_OFFER:
                gathering = self._unsent[queue] = []
                self._background.spawn(self._send(queue, gathering))
            gathering.append(task)

    async def _send(self, queue: Queue, tasks: list[Task]) -> None:
        if self._unsent.get(queue) is tasks:
            del self._unsent[queue]
        request = OfferTasksRequest(partition=queue.partition(), tasks=tasks)
        # If this is lost, the partition's next owner asks for its backlog, and a sticky task times out.
        with contextlib.suppress(CallError):
            response = await self._routes.matching(request.partition).call(calls.OFFER_TASKS, request)
            self._on_backlog(response.waiting)
            if response.abandoned:
                await asyncio.gather(*(self._unstick(queue, task) for task in tasks))

    async def _unstick(self, queue: Queue, task: Task) -> None:
        with contextlib.suppress(CallError):
            await self._runs.update(queue.namespace, task.workflow_id, task.run_id, workflow_tasks.unstick)
