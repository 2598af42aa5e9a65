"""The calls on a standalone activity: start, describe, wait for, cancel, terminate and delete."""

# Otherwise each call would evaluate the annotations of its nested functions.
from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Any

from temporalio.api.command.v1 import ScheduleActivityTaskCommandAttributes
from temporalio.api.enums.v1 import ActivityIdConflictPolicy, ActivityIdReusePolicy
from temporalio.api.errordetails.v1 import ActivityExecutionAlreadyStartedFailure
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api import activities as activity_calls
from perdure_controller.api import removal, starts
from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import activity_options, cross_namespace, standalone_activities
from perdure_controller.machine.standalone_activities import SCHEDULED_EVENT_ID
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun, Condition, WorkflowEntry
from perdure_controller.shard.deduplication import find_duplicate_start
from perdure_protocol.calls import activities as calls
from perdure_protocol.conversions import convert, duration_ns
from perdure_protocol.endpoint import Call, long_poll_timeout
from perdure_protocol.errors import AlreadyExists, CallError, InvalidArgument
from perdure_protocol.validation import check_fields, check_name

_WAIT_SECONDS = 20
_UNSUPPORTED = frozenset({"completion_callbacks"})
# The run leaves these to its activity.
_NOT_OF_THE_RUN = dict.fromkeys(("input", "header", "retry_policy", "priority", "on_conflict_options"))


def start(
    context: HandlerContext, request: api.StartActivityExecutionRequest
) -> Awaitable[api.StartActivityExecutionResponse]:
    return context.start_limiter.run(partial(_start, context, request))


def _start(
    context: HandlerContext, request: api.StartActivityExecutionRequest
) -> Awaitable[api.StartActivityExecutionResponse]:
    runs = context.runs
    check_fields(request, _UNSUPPORTED)
    check_name("task_queue", request.task_queue.name)
    cross_namespace.target_namespace(request.header)
    command = convert(request, ScheduleActivityTaskCommandAttributes)
    options = activity_options.from_command(command, request.task_queue.name, 0)
    run_start = _run_start(context, request)

    def initialize(run: Run) -> None:
        activity = standalone_activities.schedule(run, command, options, duration_ns(request.start_delay))
        activity_calls.check_allowed(context, run, activity)

    def commit(workflow: WorkflowEntry, current: CachedRun | None) -> Awaitable[api.StartActivityExecutionResponse]:
        if run_id := find_duplicate_start(workflow, request.request_id):
            return runs.when_durable(workflow, api.StartActivityExecutionResponse(run_id=run_id, started=True))
        try:
            result = starts.begin(context, workflow, current, run_start, initialize)
        except CallError as refusal:
            if current and isinstance(refusal, AlreadyExists):
                return runs.refuse_when_durable(workflow, _id_taken(current.run))
            return runs.refuse_when_durable(workflow, refusal)
        response = api.StartActivityExecutionResponse(run_id=result.cached.run.run_id, started=result.started)
        return runs.when_durable(workflow, response)

    return runs.with_workflow(request.namespace, run_start.workflow_id, commit)


def _run_start(
    context: HandlerContext, request: api.StartActivityExecutionRequest
) -> api.StartWorkflowExecutionRequest:
    """The start of the activity's run, checked. Raises Miss."""
    reuse, conflict = request.id_reuse_policy, request.id_conflict_policy
    if reuse not in ActivityIdReusePolicy.values() or conflict not in ActivityIdConflictPolicy.values():
        raise InvalidArgument("The id reuse policy or the id conflict policy is not one of an activity's.")
    run_start = convert(
        request,
        api.StartWorkflowExecutionRequest,
        # The checks refuse the id that the run will have, as they do for any workflow.
        workflow_id="unchecked",
        workflow_type={"name": request.activity_type.name},
        # Both kinds of policy have the same numbers as a workflow's.
        workflow_id_reuse_policy=reuse,
        workflow_id_conflict_policy=conflict,
        **_NOT_OF_THE_RUN,
    )
    starts.prepare(context, run_start)
    run_start.workflow_id = calls.workflow_id_of(request)
    return run_start


def _id_taken(current: Run) -> AlreadyExists:
    state = "is already running" if current.close is None else "has ended, and the id reuse policy refuses another"
    detail = ActivityExecutionAlreadyStartedFailure(start_request_id=current.start_request_id, run_id=current.run_id)
    return AlreadyExists(f"An activity with this id {state}. RunId: {current.run_id}.", detail)


async def describe(
    context: HandlerContext, request: api.DescribeActivityExecutionRequest
) -> api.DescribeActivityExecutionResponse:
    token = request.long_poll_token
    if token and not request.run_id:
        raise InvalidArgument("A long poll token needs a run id.")
    cached = await _once(context, request, lambda now: _long_poll_token(now.run) != token)
    if cached is None:
        return api.DescribeActivityExecutionResponse()

    def read(run: Run) -> api.DescribeActivityExecutionResponse:
        return api.DescribeActivityExecutionResponse(
            run_id=run.run_id,
            info=standalone_activities.describe(run),
            outcome=standalone_activities.outcome(run) if request.include_outcome else None,
            long_poll_token=_long_poll_token(run),
        )

    response = await context.runs.commit(cached, read)
    if not request.include_heartbeat_details:
        response.info.ClearField("heartbeat_details")
    if not request.include_last_failure:
        response.info.ClearField("last_failure")
    (event,) = await context.events.all(cached, SCHEDULED_EVENT_ID, SCHEDULED_EVENT_ID + 1)
    scheduled = event.activity_task_scheduled_event_attributes
    response.info.header.CopyFrom(scheduled.header)
    if request.include_input:
        response.input.CopyFrom(scheduled.input)
    return response


async def poll(context: HandlerContext, request: api.PollActivityExecutionRequest) -> api.PollActivityExecutionResponse:
    cached = await _once(context, request, attrgetter("closed_durably"))
    if cached is None:
        return api.PollActivityExecutionResponse()
    if not request.run_id:
        # A durable outcome never changes, but which run is current may have.
        await context.runs.wait_durable(cached.workflow)
    run = cached.run
    return api.PollActivityExecutionResponse(run_id=run.run_id, outcome=standalone_activities.outcome(run))


async def _once(context: HandlerContext, request: Any, condition: Condition) -> CachedRun | None:
    """The activity's run once the condition holds, or None if the long poll ends first."""
    runs, workflow_id = context.runs, calls.workflow_id_of(request)
    cached = await runs.find(request.namespace, workflow_id, request.run_id)
    if condition(cached):
        return cached
    workflow, run_id = cached.workflow, cached.run.run_id
    # A long poll must not keep an evicted run in memory.
    del cached
    await runs.wait(workflow, run_id, condition, long_poll_timeout(_WAIT_SECONDS))
    cached = await runs.find(request.namespace, workflow_id, run_id)
    return cached if condition(cached) else None


def _long_poll_token(run: Run) -> bytes:
    return b"%d" % run.transitions


async def cancel(
    context: HandlerContext, request: api.RequestCancelActivityExecutionRequest
) -> api.RequestCancelActivityExecutionResponse:
    await _update(context, request, standalone_activities.request_cancel)
    return api.RequestCancelActivityExecutionResponse()


async def terminate(
    context: HandlerContext, request: api.TerminateActivityExecutionRequest
) -> api.TerminateActivityExecutionResponse:
    await _update(context, request, standalone_activities.terminate)
    return api.TerminateActivityExecutionResponse()


async def _update(context: HandlerContext, request: Any, transition: Callable[[Run, Any], None]) -> None:
    check_fields(request)
    workflow_id = calls.workflow_id_of(request)
    await context.runs.update(request.namespace, workflow_id, request.run_id, lambda run: transition(run, request))


async def delete(
    context: HandlerContext, request: api.DeleteActivityExecutionRequest
) -> api.DeleteActivityExecutionResponse:
    deletion = api.DeleteWorkflowExecutionRequest(namespace=request.namespace)
    target = deletion.workflow_execution
    target.workflow_id, target.run_id = calls.workflow_id_of(request), request.run_id
    await removal.delete(context, deletion)
    return api.DeleteActivityExecutionResponse()


HANDLERS: dict[Call[Any, Any], Callable[[HandlerContext, Any], Awaitable[Any]]] = {
    calls.START: start,
    calls.DESCRIBE: describe,
    calls.POLL: poll,
    calls.CANCEL: cancel,
    calls.TERMINATE: terminate,
    calls.DELETE: delete,
}
