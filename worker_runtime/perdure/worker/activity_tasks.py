"""Polls for activity tasks, runs them, and reports their outcomes."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from temporalio.api.common.v1 import RetryPolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from perdure.activities import Activity
from perdure.failures import ApplicationError, text_of, write_failure
from perdure.worker.attempt import Attempt
from perdure.worker.heartbeats import Heartbeats
from perdure.worker.slots import Slots
from perdure.worker.worker_context import WorkerContext
from perdure_protocol import calls
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest
from perdure_protocol.util.logs import log_fields

log = logging.getLogger("perdure.worker")

_MAX_POLLS = 32

# Sends an eager activity's result along with its run's next commands. False if the result has yet to be sent.
FastPath = Callable[[api.PollActivityTaskQueueResponse, int, CompleteAndContinueRequest], Awaitable[bool]]


class ActivityTasks:
    def __init__(
        self,
        duty: WorkerContext,
        own: Mapping[str, Activity[..., Any]],
        built_in: Mapping[str, Activity[..., Any]],
        slots: int,
        threads: concurrent.futures.Executor,
    ) -> None:
        self._duty = duty
        self._own = own
        self.served = {**built_in, **own}
        self.slots = Slots(slots)
        self.heartbeats = Heartbeats(duty)
        self.fuse: FastPath | None = None
        self.pollers: list[asyncio.Task[None]] = []
        # Until their outcomes are reported.
        self.unfinished: dict[asyncio.Task[None], None] = {}
        self._threads = threads
        self._polls = min(max(slots // 4, 1), _MAX_POLLS)
        self._completion = CompleteAndContinueRequest(
            activity=duty.with_identity(api.RespondActivityTaskCompletedRequest())
        )

    def start(self) -> None:
        self._open_polls(self._polls if self._own else 1)

    def begin(self, task: api.PollActivityTaskQueueResponse, session: str, scheduled_event_id: int = 0) -> None:
        """Runs a task in a slot that the caller has taken. Only an eager one comes with its event's id."""
        duty = self._duty
        attempt = Attempt(task, self.served[task.activity_type.name], duty.clock())
        duty.session.hold(task.task_token, session, lambda: attempt.stop("lost"))
        self.heartbeats.add(attempt)
        self.unfinished[duty.background.spawn(self._run(attempt, scheduled_event_id))] = None

    def _open_polls(self, count: int) -> None:
        while len(self.pollers) < count:
            self.pollers.append(self._duty.background.spawn(self._poll()))

    async def _poll(self) -> None:
        duty = self._duty
        request = duty.with_identity(api.PollActivityTaskQueueRequest(task_queue=TaskQueue(name=duty.task_queue)))
        while not duty.stopping:
            await self.slots.take()
            task = None if duty.stopping else await duty.session.poll(calls.POLL_ACTIVITY_TASK, request)
            if task and not duty.stopping and task.activity_type.name in self.served:
                self.begin(task, request.worker_instance_key)
                self._open_polls(self._polls)
                continue
            self.slots.give_back()
            if task:
                await self._turn_away(task)

    async def _turn_away(self, task: api.PollActivityTaskQueueResponse) -> None:
        duty = self._duty
        if duty.stopping:
            await duty.release(task.task_token)
        elif self._own or not await duty.requeue(
            task.task_token, f"{task.workflow_execution.run_id}/{task.activity_id}"
        ):
            message = (
                f"The worker on the queue {duty.task_queue} has no activity {task.activity_type.name}. "
                f"It has: {', '.join(self._own) or 'none'}."
            )
            log.warning(
                "%s", message, extra=log_fields(task.workflow_execution.workflow_id, task.workflow_execution.run_id)
            )
            await self._fail(task, ApplicationError(message, type="NotServed"))

    async def _run(self, attempt: Attempt, scheduled_event_id: int) -> None:
        task, duty = attempt.task, self._duty
        request = CompleteAndContinueRequest()
        request.CopyFrom(self._completion)
        try:
            try:
                running = attempt.run(self._threads, request.activity.result)
                error = await (duty.spans.of_activity(task, running) if duty.spans else running)
                duty.counters.count_attempt(attempt.activity.name, error is not None, duty.clock() - attempt.began)
            finally:
                del self.heartbeats.running[attempt]
                self.slots.give_back()
            if error is not None:
                await self._report_error(attempt, error)
            elif attempt.stop_reason != "lost":
                request.activity.task_token = task.task_token
                if not (scheduled_event_id and self.fuse and await self.fuse(task, scheduled_event_id, request)):
                    await self._complete(task, request.activity)
        finally:
            self._duty.session.let_go(task.task_token)
            self.unfinished.pop(asyncio.current_task(), None)  # type: ignore[arg-type]

    async def _complete(
        self, task: api.PollActivityTaskQueueResponse, request: api.RespondActivityTaskCompletedRequest
    ) -> None:
        try:
            await self._duty.report(calls.COMPLETE_ACTIVITY, request)
        except InvalidArgument as refusal:
            await self._fail(task, ApplicationError(refusal.message, type="InvalidResult", non_retryable=True))

    async def _report_error(self, attempt: Attempt, error: BaseException) -> None:
        task, reason = attempt.task, attempt.stop_reason
        if reason in ("lost", "timed_out"):
            return
        policy: RetryPolicy | None = task.retry_policy
        if isinstance(error, asyncio.CancelledError):
            # What is reported in its place is not the activity's own error, so no class in the policy covers it.
            policy = None
            if reason == "cancelled":
                request = api.RespondActivityTaskCanceledRequest(task_token=task.task_token)
                await self._duty.report(calls.CONFIRM_ACTIVITY_CANCELED, self._duty.with_identity(request))
                return
            if reason:
                error = ApplicationError(
                    "Its worker stopped before it finished.", type="WorkerStopped", retry_after=0.01
                )
            else:
                error = ApplicationError("It raised CancelledError, unasked.", type="CancelledError")
        expected = isinstance(error, ApplicationError)
        log.warning(
            "Attempt %d of the activity %s, in %s, failed: %s",
            *(attempt.attempt, attempt.name, attempt.workflow_id, text_of(error)),
            exc_info=None if expected else error,
            extra=log_fields(attempt.workflow_id, attempt.run_id, activity=attempt.name, attempt=attempt.attempt),
        )
        await self._fail(task, error, attempt, policy)

    async def _fail(
        self,
        task: api.PollActivityTaskQueueResponse,
        error: BaseException,
        attempt: Attempt | None = None,
        policy: RetryPolicy | None = None,
    ) -> None:
        request = self._duty.with_identity(api.RespondActivityTaskFailedRequest(task_token=task.task_token))
        write_failure(error, request.failure, policy)
        if request.failure.WhichOneof("failure_info") != "application_failure_info":
            # The server takes no other kind, and an activity that uses a client can raise any.
            request.failure.application_failure_info.type = type(error).__name__
        if attempt and attempt.has_news:
            request.last_heartbeat_details.CopyFrom(attempt.take_details())
        try:
            await self._duty.report(calls.FAIL_ACTIVITY, request)
        except InvalidArgument:
            request.ClearField("last_heartbeat_details")
            request.failure.ClearField("cause")
            request.failure.application_failure_info.ClearField("details")
            await self._duty.report(calls.FAIL_ACTIVITY, request)
