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
from perdure_controller.api import standalone
from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import activity_options, cross_namespace, standalone_activities
from perdure_controller.machine.standalone import SCHEDULED_EVENT_ID
from perdure_controller.machine.state import Run
from perdure_protocol.calls import activities as calls
from perdure_protocol.conversions import convert, duration_ns
from perdure_protocol.endpoint import Call
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.large_values import STAYS_IN_NAMESPACE, is_reference
from perdure_protocol.names import BUILT_IN_PREFIX
from perdure_protocol.validation import check_fields, check_name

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
    check_fields(request, _UNSUPPORTED)
    check_name("task_queue", request.task_queue.name)
    if request.activity_type.name.startswith(BUILT_IN_PREFIX):
        raise InvalidArgument(f"An activity whose name begins with {BUILT_IN_PREFIX} runs only as a definition's step.")
    if cross_namespace.target_namespace(request.header) not in ("", request.namespace) and is_reference(request.input):
        raise InvalidArgument(STAYS_IN_NAMESPACE)
    command = convert(request, ScheduleActivityTaskCommandAttributes)
    options = activity_options.from_command(command, request.task_queue.name, 0)
    run_start = _run_start(context, request)

    def initialize(run: Run) -> None:
        activity = standalone_activities.schedule(run, command, options, duration_ns(request.start_delay))
        activity_calls.check_allowed(context, run, activity)

    types = api.StartActivityExecutionResponse, ActivityExecutionAlreadyStartedFailure
    return standalone.start(context, run_start, initialize, *types)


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
        workflow_type={"name": request.activity_type.name},
        # Both kinds of policy have the same numbers as a workflow's.
        workflow_id_reuse_policy=reuse,
        workflow_id_conflict_policy=conflict,
        **_NOT_OF_THE_RUN,
    )
    standalone.prepare(context, run_start, calls.workflow_id_of(request))
    return run_start


async def describe(
    context: HandlerContext, request: api.DescribeActivityExecutionRequest
) -> api.DescribeActivityExecutionResponse:
    cached = await standalone.once_changed(context, request, calls.workflow_id_of(request))
    if cached is None:
        return api.DescribeActivityExecutionResponse()

    def read(run: Run) -> api.DescribeActivityExecutionResponse:
        return api.DescribeActivityExecutionResponse(
            run_id=run.run_id,
            info=standalone_activities.describe(run),
            outcome=standalone_activities.outcome(run) if request.include_outcome else None,
            long_poll_token=standalone.long_poll_token(run),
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
    cached = await standalone.once(context, request, calls.workflow_id_of(request), attrgetter("closed_durably"))
    if cached is None:
        return api.PollActivityExecutionResponse()
    if not request.run_id:
        # A durable outcome never changes, but which run is current may have.
        await context.runs.wait_durable(cached.workflow)
    run = cached.run
    return api.PollActivityExecutionResponse(run_id=run.run_id, outcome=standalone_activities.outcome(run))


async def cancel(
    context: HandlerContext, request: api.RequestCancelActivityExecutionRequest
) -> api.RequestCancelActivityExecutionResponse:
    await standalone.update(context, request, calls.workflow_id_of(request), standalone_activities.request_cancel)
    return api.RequestCancelActivityExecutionResponse()


async def terminate(
    context: HandlerContext, request: api.TerminateActivityExecutionRequest
) -> api.TerminateActivityExecutionResponse:
    await standalone.terminate(context, request, calls.workflow_id_of(request))
    return api.TerminateActivityExecutionResponse()


async def delete(
    context: HandlerContext, request: api.DeleteActivityExecutionRequest
) -> api.DeleteActivityExecutionResponse:
    await standalone.delete(context, request, calls.workflow_id_of(request))
    return api.DeleteActivityExecutionResponse()


HANDLERS: dict[Call[Any, Any], Callable[[HandlerContext, Any], Awaitable[Any]]] = {
    calls.START: start,
    calls.DESCRIBE: describe,
    calls.POLL: poll,
    calls.CANCEL: cancel,
    calls.TERMINATE: terminate,
    calls.DELETE: delete,
}
