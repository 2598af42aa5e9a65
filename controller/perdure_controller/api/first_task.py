"""Starts a new run's first workflow task in the transition that starts the run, if a worker is ready for it."""

# Otherwise each call would evaluate the annotations of its nested functions.
from __future__ import annotations

from functools import partial

from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import HandlerContext
from perdure_controller.api.workflow_tasks import dispatch
from perdure_controller.machine import transfer, workflow_tasks
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun
from perdure_protocol.names import session_of
from perdure_protocol.partitions import ClaimedPoll
from perdure_protocol.util.promise import Promise, resolved


class FirstTask:
    """The task goes to the starter if that asks for an eager start, or else to a waiting poll in this process."""

    __slots__ = ("_context", "_poll", "_request", "_task")

    def __init__(self, context: HandlerContext, request: api.StartWorkflowExecutionRequest) -> None:
        self._context = context
        self._request = request
        self._poll: ClaimedPoll | None = None
        self._task: transfer.DispatchedTask | None = None

    def schedule(self, run: Run) -> None:
        workflow_tasks.ensure_scheduled(run)
        if run.task is None or run.queued:
            return
        context, request, router = self._context, self._request, self._context.version_router
        if request.request_eager_execution and router.worker_matches(run, request.eager_worker_deployment_options):
            run.options.eager_execution_accepted = True
            self._task = dispatch(context, run, run.task, request.identity, "", partial=False)
        elif context.claim_poll and (
            poll := context.claim_poll(run.namespace, run.task_queue, router.version_for(run))
        ):
            self._poll = poll
            self._task = dispatch(context, run, run.task, poll.identity, poll.worker_key, partial=False)

    def abandon(self) -> None:
        """Called if the run has not started after all."""
        self._answer_poll(resolved(api.PollWorkflowTaskQueueResponse()))

    def deliver(
        self, cached: CachedRun, response: api.StartWorkflowExecutionResponse, patience: float
    ) -> Promise[api.StartWorkflowExecutionResponse]:
        """Sends the task on its way, and gives the response once the start is durable."""
        runs, events, poll, task = self._context.runs, self._context.events, self._poll, self._task
        durable = runs.when_durable(cached.workflow, response)
        if task is None:
            return durable

        def with_history(_: object) -> Promise[api.PollWorkflowTaskQueueResponse]:
            return events.response_with_history(cached, task)

        if poll is None:
            eager: Promise[api.PollWorkflowTaskQueueResponse] = durable.then(with_history)
            return eager.then(partial(_with_eager_task, response))
        # Perdure's workflow code has no effects, so it may run before the commit. Temporal's runs local activities.
        if session_of(poll.worker_key) and events.fill_from_memory(task.response.history, cached, task.first, task.end):
            runs.postpone_commit(cached, patience)
            self._answer_poll(resolved(task.response))
        else:
            self._answer_poll(runs.wait_durable(cached.workflow).then(with_history))
        return durable

    def _answer_poll(self, started: Promise[api.PollWorkflowTaskQueueResponse]) -> None:
        if self._poll:
            self._poll.deliver(
                started, self._context.routes.history(self._request.namespace, self._request.workflow_id)
            )


def _with_eager_task(
    response: api.StartWorkflowExecutionResponse, task: api.PollWorkflowTaskQueueResponse
) -> api.StartWorkflowExecutionResponse:
    response.eager_workflow_task.CopyFrom(task)
    return response
