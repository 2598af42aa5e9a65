"""Sends a task's commands, and acts on the reply."""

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
# its busy runs back through the queue, each about this often, and more seldom the more history there is to send.
SHARE_SECONDS = 20.0
_SHARE_SECONDS_PER_EVENT = 0.002


class TaskCompleter:
    def __init__(
        self,
        duty: WorkerContext,
        activities: ActivityTasks | None,
        sticky: TaskQueue | None,
        versioning: Versioning | None,
    ) -> None:
        self._duty = duty
        self._activities = activities
        self._versioning = versioning
        self._shared_at = duty.clock() + SHARE_SECONDS
        self._template = duty.with_identity(api.RespondWorkflowTaskCompletedRequest())
        self._template.capabilities.discard_speculative_workflow_task_with_events = True
        if sticky:
            self._template.return_new_workflow_task = True
            self._template.sticky_attributes.worker_task_queue.CopyFrom(sticky)
            self._template.sticky_attributes.schedule_to_start_timeout.seconds = _STICKY_SECONDS

    async def advance(
        self, entry: CachedWorkflow, executor: Executor, request: CompleteAndContinueRequest
    ) -> api.PollWorkflowTaskQueueResponse | None:
        """Returns the run's next task, if the reply holds it. Raises CallError."""
        steps = executor.pending
        self._duty.counters.workflow_tasks += 1
        if spans := self._duty.spans:
            spans.of_workflow_task(executor.run, steps)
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
                entry.overtaken += 1
                entry.evict()
                return None
            self._note(entry, executor, reply)
            completed = reply.completed
            if self._activities:
                for task in completed.activity_tasks:
                    step = eager.pop(task.activity_id)
                    self._activities.begin(task, request.workflow_task.worker_instance_key, step.event_id)
                if CANCEL_ACTIVITY in [step.kind for step in steps]:
                    self._activities.heartbeats.ask_now(executor.run.run_id)
        finally:
            if eager and self._activities:
                self._activities.slots.give_back(len(eager))
        return completed.workflow_task if completed.workflow_task.task_token else None

    def _fill(self, executor: Executor, request: api.RespondWorkflowTaskCompletedRequest) -> dict[str, PendingCommand]:
        """Returns the activities that have a slot here, by id."""
        duty = self._duty
        request.MergeFrom(self._template)
        if self._versioning:
            request.versioning_behavior = VERSIONING[executor.workflow.versioning or self._versioning]
        leaving = duty.stopping or self._shares(executor)
        if leaving:
            request.return_new_workflow_task = False
            request.ClearField("sticky_attributes")
        activities = None if leaving or executor.run.closing else self._activities
        eager: dict[str, PendingCommand] = {}
        commands = request.commands
        for step in executor.pending:
            if activities and step.kind == ACTIVITY and len(eager) < _MAX_EAGER:
                attributes = step.command.schedule_activity_task_command_attributes
                if (
                    attributes.task_queue.name == duty.task_queue
                    and attributes.activity_type.name in activities.served
                    and not (attributes.HasField("header") and NAMESPACE_HEADER in attributes.header.fields)
                    and activities.slots.take_if_free()
                ):
                    attributes.request_eager_execution = True
                    eager[attributes.activity_id] = step
            commands.append(step.command)
        if executor.updates.messages:
            request.messages.extend(executor.updates.messages)
        return eager

    def _shares(self, executor: Executor) -> bool:
        busy = len(self._activities.unfinished) if self._activities else 0
        if busy < 2:
            return False
        now = self._duty.clock()
        due = now - self._shared_at > SHARE_SECONDS / busy + _SHARE_SECONDS_PER_EVENT * executor.next_event_id
        if due and any(step.kind == ACTIVITY for step in executor.pending):
            self._shared_at = now
            return True
        return False

    async def _send(self, request: CompleteAndContinueRequest) -> CompleteAndContinueResponse:
        session = self._duty.session
        while True:
            request.workflow_task.worker_instance_key = session.awaited[id(request)] = key = session.key
            try:
                for page in pages_of(request, self._duty.tuning.unpaged_completion_bytes):
                    reply = await self._duty.connection.endpoint.call(calls.COMPLETE_AND_CONTINUE, page)
                return reply
            except RETRYABLE as error:
                session.mark_uncertain(key, error)
                # A task's token makes a repeat harmless. A step's time would have gone stale.
                if request.HasField("activity"):
                    raise
            finally:
                del session.awaited[id(request)]
            await asyncio.sleep(0.2)

    def _note(self, entry: CachedWorkflow, executor: Executor, reply: CompleteAndContinueResponse) -> None:
        if reply.completed.reset_history_event_id:
            in_step = executor.forget_task()
        else:
            in_step = reply.started_event_id == executor.started_event_id
            executor.confirm()
        if not in_step:
            entry.evict()
        elif reply.HasField("position"):
            entry.position, entry.position_at = reply.position, self._duty.clock()
