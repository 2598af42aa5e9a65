"""Polls for activity tasks, runs them, and reports their outcomes."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from temporalio.api.common.v1 import RetryPolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from perdure.activities import Activity
from perdure.failures import ApplicationError, text_of, write_failure
from perdure.logs import log
from perdure.worker.attempt import Attempt
from perdure.worker.heartbeats import Heartbeats
from perdure.worker.slots import Slots
from perdure.worker.worker_context import WorkerContext
from perdure_protocol import calls
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest
from perdure_protocol.util.logs import log_fields

_MAX_POLLS = 32

# Sends an eager activity's result along with its run's next commands. False if the result has yet to be sent.
FastPath = Callable[[api.PollActivityTaskQueueResponse, int, CompleteAndContinueRequest], Awaitable[bool]]


class ActivityTasks:
    def __init__(
        self,
        context: WorkerContext,
        own: Mapping[str, Activity[..., Any]],
        built_in: Mapping[str, Activity[..., Any]],
        slots: int,
        threads: concurrent.futures.Executor,
    ) -> None:
        self._context = context
        self._own = own
        self.served = {**built_in, **own}
        self.slots = Slots(slots)
        self.heartbeats = Heartbeats(context)
        self.fast_path: FastPath | None = None
        self.pollers: list[asyncio.Task[None]] = []
        # The attempts whose outcomes have not been reported yet.
        self.unfinished: dict[asyncio.Task[None], None] = {}
        self._threads = threads
        self._polls = min(max(slots // 4, 1), _MAX_POLLS)
        self._completion = CompleteAndContinueRequest(
            activity=context.with_identity(api.RespondActivityTaskCompletedRequest())
        )

    def start(self) -> None:
        self._open_polls(self._polls if self._own else 1)

    def begin(self, task: api.PollActivityTaskQueueResponse, session: str, scheduled_event_id: int = 0) -> None:
        """Runs a task in a slot that the caller has taken. Only an eager task has a `scheduled_event_id`."""
        context = self._context
        attempt = Attempt(task, self.served[task.activity_type.name], context.clock())
        context.session.track(task.task_token, session, lambda: attempt.stop("lost"))
        self.heartbeats.add(attempt)
        self.unfinished[context.background.spawn(self._run(attempt, scheduled_event_id))] = None

    def _open_polls(self, count: int) -> None:
        while len(self.pollers) < count:
            self.pollers.append(self._context.background.spawn(self._poll()))

    async def _poll(self) -> None:
        context = self._context
        request = context.with_identity(api.PollActivityTaskQueueRequest(task_queue=TaskQueue(name=context.task_queue)))
        while not context.stopping:
            await self.slots.take()
            task = None if context.stopping else await context.session.poll(calls.POLL_ACTIVITY_TASK, request)
            if task and not context.stopping and task.activity_type.name in self.served:
                self.begin(task, request.worker_instance_key)
                self._open_polls(self._polls)
                continue
            self.slots.release()
            if task:
                await self._reject(task)

    async def _reject(self, task: api.PollActivityTaskQueueResponse) -> None:
        context, execution = self._context, task.workflow_execution
        if context.stopping:
            await context.release(task.task_token)
        elif self._own or not await context.requeue(task.task_token, f"{execution.run_id}/{task.activity_id}"):
            message = (
                f"The worker on the queue {context.task_queue} has no activity {task.activity_type.name}. "
                f"It has: {', '.join(self._own) or 'none'}."
            )
            log.warning("%s", message, extra=log_fields(execution.workflow_id, execution.run_id))
            await self._fail(task, ApplicationError(message, type="NotServed"))

    async def _run(self, attempt: Attempt, scheduled_event_id: int) -> None:
        task, context = attempt.task, self._context
        request = CompleteAndContinueRequest()
        request.CopyFrom(self._completion)
        try:
            try:
                running = attempt.run(self._threads, request.activity.result)
                error = await (context.spans.of_activity(task, running) if context.spans else running)
                seconds = context.clock() - attempt.began
                context.counters.count_attempt(attempt.activity.name, error is not None, seconds)
            finally:
                del self.heartbeats.running[attempt]
                self.slots.release()
            if error is not None:
                await self._report_error(attempt, error)
            elif attempt.stop_reason != "lost":
                request.activity.task_token = task.task_token
                fast_path = self.fast_path if scheduled_event_id else None
                if fast_path is None or not await fast_path(task, scheduled_event_id, request):
                    await self._complete(task, request.activity)
        finally:
            self._context.session.untrack(task.task_token)
            self.unfinished.pop(asyncio.current_task(), None)  # type: ignore[arg-type]

    async def _complete(
        self, task: api.PollActivityTaskQueueResponse, request: api.RespondActivityTaskCompletedRequest
    ) -> None:
        try:
            await self._context.report(calls.COMPLETE_ACTIVITY, request)
        except InvalidArgument as refusal:
            await self._fail(task, ApplicationError(refusal.message, type="InvalidResult", non_retryable=True))

    async def _report_error(self, attempt: Attempt, error: BaseException) -> None:
        task, reason = attempt.task, attempt.stop_reason
        if reason in ("lost", "timed_out"):
            return
        policy: RetryPolicy | None = task.retry_policy
        if isinstance(error, asyncio.CancelledError):
            # The substituted failure is not the activity's own, so the policy's error classes do not apply.
            policy = None
            if reason == "cancelled":
                request = api.RespondActivityTaskCanceledRequest(task_token=task.task_token)
                await self._context.report(calls.CONFIRM_ACTIVITY_CANCELED, self._context.with_identity(request))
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
        request = self._context.with_identity(api.RespondActivityTaskFailedRequest(task_token=task.task_token))
        write_failure(error, request.failure, policy)
        if request.failure.WhichOneof("failure_info") != "application_failure_info":
            # The server accepts only application failures, but an activity that uses a client can raise other kinds.
            request.failure.application_failure_info.type = type(error).__name__
        if attempt and attempt.has_unsent_heartbeat:
            request.last_heartbeat_details.CopyFrom(attempt.take_details())
        try:
            await self._context.report(calls.FAIL_ACTIVITY, request)
        except InvalidArgument:
            request.ClearField("last_heartbeat_details")
            request.failure.ClearField("cause")
            request.failure.application_failure_info.ClearField("details")
            await self._context.report(calls.FAIL_ACTIVITY, request)
