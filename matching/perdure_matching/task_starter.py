"""Asks History to record a task as started for a poller, and releases the task if the poll is cancelled meanwhile."""

import asyncio
import contextlib
import logging
from typing import TypeVar

from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse, PollWorkflowTaskQueueResponse

from perdure_matching.fair_queue import Offer
from perdure_matching.partition import TaskPartition
from perdure_protocol import calls
from perdure_protocol.endpoint import Call, Endpoint, Routes
from perdure_protocol.errors import RETRYABLE, CallError, NotFound
from perdure_protocol.partitions import PollRequest
from perdure_protocol.proto.roles_pb2 import StartTaskRequest
from perdure_protocol.proto.worker_pb2 import ReleaseTaskRequest
from perdure_protocol.util.background import Background
from perdure_protocol.util.logs import log_fields

Started = TypeVar("Started", PollWorkflowTaskQueueResponse, PollActivityTaskQueueResponse)

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2


class TaskStarter:
    def __init__(self, routes: Routes, background: Background) -> None:
        self._routes = routes
        self._background = background

    async def start(
        self, call: Call[StartTaskRequest, Started], partition: TaskPartition, offer: Offer, poll: PollRequest
    ) -> Started | None:
        """Returns None if History no longer has the task."""
        request = StartTaskRequest(
            partition=offer.partition,
            task=offer.task,
            identity=poll.identity,
            worker_instance_key=poll.worker_instance_key,
            deployment_options=poll.deployment_options,
        )
        delivery: asyncio.Future[Started | None] = asyncio.get_running_loop().create_future()
        self._background.spawn(self._start_and_deliver(call, request, delivery, partition, offer))
        try:
            return await delivery
        except asyncio.CancelledError:
            if not delivery.cancelled() and not delivery.exception() and (started := delivery.result()):
                self._background.spawn(self._release(offer, started.task_token))
            raise

    async def _start_and_deliver(
        self,
        call: Call[StartTaskRequest, Started],
        request: StartTaskRequest,
        delivery: asyncio.Future[Started | None],
        partition: TaskPartition,
        offer: Offer,
    ) -> None:
        started = None
        try:
            started = await self._owner(offer).call(call, request)
        except NotFound:
            pass
        except RETRYABLE as error:
            # The start may have been applied. Failing the poll makes Perdure's worker give up tasks that it never got.
            if not delivery.done():
                delivery.set_exception(error)
            await asyncio.sleep(_RETRY_SECONDS)
            partition.requeue(offer)
            return
        except Exception:
            log.exception("Could not start a task", extra=log_fields(offer.task.workflow_id, offer.task.run_id))
        if not delivery.done():
            delivery.set_result(started)
        elif started is not None:
            await self._release(offer, started.task_token)

    async def _release(self, offer: Offer, token: bytes) -> None:
        with contextlib.suppress(CallError):
            await self._owner(offer).call(calls.RELEASE_TASK, ReleaseTaskRequest(task_token=token))

    def _owner(self, offer: Offer) -> Endpoint:
        return self._routes.history(offer.task.namespace or offer.partition.namespace, offer.task.workflow_id)
