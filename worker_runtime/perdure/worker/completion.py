"""Completes a workflow task: sends its commands, and starts the eager activities in the reply."""

import asyncio

from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from perdure.options import Versioning
from perdure.replay.commands import ACTIVITY, CANCEL_ACTIVITY
from perdure.replay.executor import Executor
from perdure.replay.instance import PendingCommand
from perdure.worker.activity_tasks import ActivityTasks
from perdure.worker.cache import CachedWorkflow
from perdure.worker.paging import pages_of
from perdure.worker.worker_context import WorkerContext
from perdure.workflows import VERSIONING
from perdure_protocol import calls
from perdure_protocol.errors import RETRYABLE
from perdure_protocol.names import NAMESPACE_HEADER
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest, CompleteAndContinueResponse

# The rest of a fan-out goes through the queue, where every worker gets a share.
_MAX_EAGER = 3
_STICKY_SECONDS = 2
# A run on the fast paths would never leave its worker, and a new worker would have nothing to do. So a worker sends
# its busy runs back through the queue, each about this often, and less often the longer its history is.
REBALANCE_SECONDS = 20.0
_REBALANCE_SECONDS_PER_EVENT = 0.002


class TaskCompleter:
    def __init__(
        self,
        context: WorkerContext,
        activities: ActivityTasks | None,
        sticky: TaskQueue | None,
        versioning: Versioning | None,
    ) -> None:
        self._context = context
        self._activities = activities
        self._versioning = versioning
        self._rebalanced_at = context.clock() + REBALANCE_SECONDS
        self._template = context.with_identity(api.RespondWorkflowTaskCompletedRequest())
        self._template.capabilities.discard_speculative_workflow_task_with_events = True
        if sticky:
            self._template.return_new_workflow_task = True
            self._template.sticky_attributes.worker_task_queue.CopyFrom(sticky)
            self._template.sticky_attributes.schedule_to_start_timeout.seconds = _STICKY_SECONDS

    async def complete(
        self, entry: CachedWorkflow, executor: Executor, request: CompleteAndContinueRequest
    ) -> api.PollWorkflowTaskQueueResponse | None:
        """Returns the run's next task, if the reply holds it. Raises CallError."""
        sent = executor.pending
        self._context.counters.workflow_tasks += 1
        if spans := self._context.spans:
            spans.of_workflow_task(executor.run, sent)
        eager = self._fill(executor, request.workflow_task)
        run = executor.run
        if run.warnings:
            request.warnings.extend(run.warnings)
            run.warnings.clear()
        if run.postponing:
            request.defers_updates = True
        entry.position = None
        try:
            reply = await self._send(request)
            if reply.conflict:
                entry.conflicts += 1
                entry.evict()
                return None
            self._apply_reply(entry, executor, reply)
            completed = reply.completed
            if self._activities:
                for task in completed.activity_tasks:
                    scheduled = eager.pop(task.activity_id)
                    self._activities.begin(task, request.workflow_task.worker_instance_key, scheduled.event_id)
                if CANCEL_ACTIVITY in [each.kind for each in sent]:
                    self._activities.heartbeats.send_now(executor.run.run_id)
        finally:
            if eager and self._activities:
                self._activities.slots.release(len(eager))
        return completed.workflow_task if completed.workflow_task.task_token else None

    def _fill(self, executor: Executor, request: api.RespondWorkflowTaskCompletedRequest) -> dict[str, PendingCommand]:
        """Fills in the request. Returns the eager activities, by id, for each of which it has taken a slot."""
        context = self._context
        request.MergeFrom(self._template)
        if self._versioning:
            request.versioning_behavior = VERSIONING[executor.workflow.versioning or self._versioning]
        leaving = context.stopping or self._should_rebalance(executor)
        if leaving:
            request.return_new_workflow_task = False
            request.ClearField("sticky_attributes")
        activities = None if leaving or executor.run.closing else self._activities
        eager: dict[str, PendingCommand] = {}
        commands = request.commands
        for each in executor.pending:
            if activities and each.kind == ACTIVITY and len(eager) < _MAX_EAGER:
                attributes = each.command.schedule_activity_task_command_attributes
                if (
                    attributes.task_queue.name == context.task_queue
                    and attributes.activity_type.name in activities.served
                    and not (attributes.HasField("header") and NAMESPACE_HEADER in attributes.header.fields)
                    and activities.slots.take_if_free()
                ):
                    attributes.request_eager_execution = True
                    eager[attributes.activity_id] = each
            commands.append(each.command)
        if executor.updates.messages:
            request.messages.extend(executor.updates.messages)
        return eager

    def _should_rebalance(self, executor: Executor) -> bool:
        busy = len(self._activities.unfinished) if self._activities else 0
        if busy < 2:
            return False
        now = self._context.clock()
        interval = REBALANCE_SECONDS / busy + _REBALANCE_SECONDS_PER_EVENT * executor.next_event_id
        if now - self._rebalanced_at > interval and any(each.kind == ACTIVITY for each in executor.pending):
            self._rebalanced_at = now
            return True
        return False

    async def _send(self, request: CompleteAndContinueRequest) -> CompleteAndContinueResponse:
        session = self._context.session
        while True:
            request.workflow_task.worker_instance_key = session.awaited[id(request)] = key = session.key
            try:
                for page in pages_of(request, self._context.tuning.unpaged_completion_bytes):
                    reply = await self._context.connection.endpoint.call(calls.COMPLETE_AND_CONTINUE, page)
                return reply
            except RETRYABLE as error:
                session.mark_uncertain(key, error)
                # The task token makes a retry harmless, but the fast path's predicted time would be stale.
                if request.HasField("activity"):
                    raise
            finally:
                del session.awaited[id(request)]
            await asyncio.sleep(0.2)

    def _apply_reply(self, entry: CachedWorkflow, executor: Executor, reply: CompleteAndContinueResponse) -> None:
        if reply.completed.reset_history_event_id:
            in_sync = executor.forget_task()
        else:
            in_sync = reply.started_event_id == executor.started_event_id
            executor.confirm()
        if not in_sync:
            entry.evict()
        elif reply.HasField("position"):
            entry.position, entry.position_at = reply.position, self._context.clock()
