"""What a worker's two halves share: its queue, its session, and whether it is stopping."""

import asyncio
import logging
from typing import Any

from temporalio.api.deployment.v1 import WorkerDeploymentOptions

from perdure.client.client import Client
from perdure.telemetry import tracing
from perdure.telemetry.counters import WorkerCounters
from perdure.worker.session import Session
from perdure_protocol import calls
from perdure_protocol.endpoint import Call, Request
from perdure_protocol.errors import CallError, NotFound
from perdure_protocol.proto.worker_pb2 import ReleaseTaskRequest
from perdure_protocol.util.background import Background

log = logging.getLogger("perdure.worker")

_PASS_ON_SECONDS = 10
_PASSED_ON_REMEMBERED = 10_000


class WorkerContext:
    def __init__(self, client: Client, task_queue: str, deployment: WorkerDeploymentOptions) -> None:
        self.connection = client.connection
        self.tuning = client.tuning
        self.task_queue = task_queue
        self.deployment = deployment
        self.clock = asyncio.get_running_loop().time
        # Ends with the worker.
        self.background = Background()
        self.session = Session(client.connection, self.background)
        self.stopping = False
        self.counters = WorkerCounters()
        self.spans = tracing.active()
        self._passed_on: dict[str, float] = {}

    def with_identity(self, request: Request) -> Request:
        """Says who sends the request. Stamp once and copy, where speed matters."""
        message: Any = request
        message.namespace = self.connection.namespace
        message.identity = self.connection.identity
        if hasattr(message, "deployment_options"):
            message.deployment_options.CopyFrom(self.deployment)
        return request

    async def report(self, call: Call[Request, Any], request: Request) -> None:
        """Sends an outcome, for as long as that takes. It is no error that the server no longer wants it."""
        try:
            await self.connection.call(call, request, "forever")
        except NotFound as error:
            log.debug("%s came too late: %s", call.name, error)

    async def release(self, token: bytes) -> None:
        try:
            await self.report(
                calls.RELEASE_TASK, ReleaseTaskRequest(namespace=self.connection.namespace, task_token=token)
            )
        except CallError as error:
            log.warning("Could not hand a task back: %s", error)

    async def requeue(self, token: bytes, key: str) -> bool:
        """Leaves a task to the queue's other workers, unless they have had their chance.

        A worker with no code of a kind still polls for that kind, to serve definitions.
        """
        if len(self._passed_on) >= _PASSED_ON_REMEMBERED:
            self._passed_on.clear()
        if self.clock() - self._passed_on.setdefault(key, self.clock()) > _PASS_ON_SECONDS:
            return False
        await self.release(token)
        await asyncio.sleep(0.5)
        return True
