"""One open poll: it waits in a partition, and has History start the task that it is matched with."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure_matching.fair_queue import Offer
from perdure_matching.partition import TaskPartition
from perdure_protocol import calls
from perdure_protocol.endpoint import Call, Endpoint, Routes
from perdure_protocol.errors import RETRYABLE, CallError, NotFound
from perdure_protocol.partitions import PollRequest
from perdure_protocol.proto.roles_pb2 import Partition, StartTaskRequest
from perdure_protocol.proto.worker_pb2 import ReleaseTaskRequest
from perdure_protocol.util.logs import log_fields
from perdure_protocol.util.promise import Promise, attempt, log_unexpected
from perdure_protocol.util.timeouts import Bucket, Timeouts

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class PollContext:
    routes: Routes
    timeouts: Timeouts
    loop: asyncio.AbstractEventLoop
    # The partition in which a poll is to wait, or None if its worker has shut down. Raises Moved.
    partition_for: Callable[["Poll"], "TaskPartition[Poll] | None"]


@dataclass(slots=True, eq=False)
class Poll:
    context: PollContext
    request: PollRequest
    partition_name: Partition
    # The call that starts a task of this kind, and the type of the poll's response.
    start_call: Call[StartTaskRequest, Any]
    response: type[Any]
    worker_key: str
    version: str
    ends_at: float
    answer: Promise[Any]
    # Both are set while the poll waits.
    _partition: "TaskPartition[Poll] | None" = None
    _timeout: Bucket | None = None

    @property
    def identity(self) -> str:
        return self.request.identity

    def wait(self) -> None:
        left = self.ends_at - self.context.loop.time()
        try:
            partition = self.context.partition_for(self) if left > 0 else None
        except CallError as error:
            self.answer.reject(error)
            return
        if partition is None:
            self.answer.resolve(self.response())
            return
        self._partition, self._timeout = partition, self.context.timeouts.add(left, self.end)
        self.answer.on_cancel = self.stop_waiting
        partition.add_poller(self)

    def stop_waiting(self) -> None:
        if self._partition is not None and self._timeout is not None:
            self._partition.remove_poller(self)
            del self._timeout[self.end]
            self._partition = self._timeout = self.answer.on_cancel = None

    def end(self, error: CallError | None = None) -> None:
        self.stop_waiting()
        if error:
            self.answer.reject(error)
        else:
            self.answer.resolve(self.response())

    def start(self, offer: Offer) -> None:
        partition, task = self._partition, offer.task
        assert partition is not None
        self.stop_waiting()
        request = StartTaskRequest(
            partition=offer.partition, task=task, identity=self.request.identity, worker_instance_key=self.worker_key
        )
        if self.request.HasField("deployment_options"):
            request.deployment_options.CopyFrom(self.request.deployment_options)
        owner = self.context.routes.history(task.namespace or offer.partition.namespace, task.workflow_id)
        started = attempt(owner.call, self.start_call, request)
        started.then(partial(self._hand_over, owner), partial(self._not_started, partition, offer))

    def deliver(self, started: Promise[Any], owner: Endpoint) -> None:
        started.then(partial(self._hand_over, owner), self.answer.reject)

    def _hand_over(self, owner: Endpoint, started: Any) -> None:
        release = partial(_release, owner, started)
        if self.answer.settled:
            release()
        else:
            self.answer.on_discard = release
            self.answer.resolve(started)

    def _not_started(self, partition: "TaskPartition[Poll]", offer: Offer, error: BaseException) -> None:
        if isinstance(error, RETRYABLE):
            # The start may have been applied. Failing the poll makes Perdure's worker give up tasks that it never got.
            self.answer.reject(error)
            self.context.timeouts.add(_RETRY_SECONDS, partial(partition.requeue, offer))
            return
        if not isinstance(error, NotFound | asyncio.CancelledError):
            fields = log_fields(offer.task.workflow_id, offer.task.run_id)
            log.error("Could not start a task", exc_info=error, extra=fields)
        if not self.answer.settled:
            self.wait()


def _release(owner: Endpoint, started: Any) -> None:
    """Gives back a task whose poll was cancelled. If this fails, the task times out."""
    if started.task_token:
        attempt(owner.call, calls.RELEASE_TASK, ReleaseTaskRequest(task_token=started.task_token)).catch(log_unexpected)
