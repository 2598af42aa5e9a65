"""The calls on a standalone Nexus operation: start, describe, wait for, cancel, terminate and delete."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from temporalio.api.command.v1 import ScheduleNexusOperationCommandAttributes
from temporalio.api.common.v1 import WorkflowType
from temporalio.api.enums.v1 import NexusOperationIdConflictPolicy, NexusOperationIdReusePolicy, NexusOperationWaitStage
from temporalio.api.errordetails.v1 import NexusOperationExecutionAlreadyStartedFailure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api import standalone
from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import nexus_operations, standalone_operations
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun
from perdure_protocol.calls import nexus as calls
from perdure_protocol.conversions import convert
from perdure_protocol.endpoint import Call
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.policy_rules import operation_name
from perdure_protocol.search_attributes import KEYWORD, NEXUS_OPERATION, NEXUS_SERVICE, payload_of
from perdure_protocol.util.promise import until_loaded
from perdure_protocol.validation import check_fields, check_name

_STARTED = NexusOperationWaitStage.NEXUS_OPERATION_WAIT_STAGE_STARTED
_CLOSED = NexusOperationWaitStage.NEXUS_OPERATION_WAIT_STAGE_CLOSED
_UNSUPPORTED = frozenset({"completion_callbacks"})


async def start(
    context: HandlerContext, request: api.StartNexusOperationExecutionRequest
) -> api.StartNexusOperationExecutionResponse:
    check_fields(request, _UNSUPPORTED)
    check_name("endpoint", request.endpoint)
    command = convert(request, ScheduleNexusOperationCommandAttributes)
    nexus_operations.check(command)
    # The endpoint may have been created a moment ago.
    endpoints = context.endpoints.documents
    if not (endpoints.cached(request.endpoint) or await endpoints.get(request.endpoint)):
        raise NotFound(f'endpoint "{request.endpoint}" not found')
    run_start = _run_start(request)
    await until_loaded(standalone.prepare, context, run_start, calls.workflow_id_of(request))

    def initialize(run: Run) -> None:
        run.endpoints = context.endpoint_router
        nexus_operations.schedule(run, command, 0)

    types = api.StartNexusOperationExecutionResponse, NexusOperationExecutionAlreadyStartedFailure
    return await context.start_limiter.run(partial(standalone.start, context, run_start, initialize, *types))


def _run_start(request: api.StartNexusOperationExecutionRequest) -> api.StartWorkflowExecutionRequest:
    """The run is listed with the endpoint as its task queue."""
    reuse, conflict = request.id_reuse_policy, request.id_conflict_policy
    if reuse not in NexusOperationIdReusePolicy.values() or conflict not in NexusOperationIdConflictPolicy.values():
        raise InvalidArgument("The id reuse policy or the id conflict policy is not one of a Nexus operation's.")
    run_start = convert(
        request,
        api.StartWorkflowExecutionRequest,
        workflow_type=WorkflowType(name=operation_name(request)),
        task_queue=TaskQueue(name=request.endpoint),
        # Both kinds of policy have the same numbers as a workflow's.
        workflow_id_reuse_policy=reuse,
        workflow_id_conflict_policy=conflict,
        input=None,
        on_conflict_options=None,
    )
    for name, value in ((NEXUS_SERVICE, request.service), (NEXUS_OPERATION, request.operation)):
        run_start.search_attributes.indexed_fields[name].CopyFrom(payload_of(value, KEYWORD))
    return run_start


async def describe(
    context: HandlerContext, request: api.DescribeNexusOperationExecutionRequest
) -> api.DescribeNexusOperationExecutionResponse:
    cached = await standalone.once_changed(context, request, calls.workflow_id_of(request))
    if cached is None:
        return api.DescribeNexusOperationExecutionResponse()
    info, token, end = await context.runs.commit(
        cached, lambda run: (standalone_operations.describe(run), standalone.long_poll_token(run), run.next_event_id)
    )
    events = await context.events.all(cached, 1, end)
    standalone_operations.add_history(info, events)
    return api.DescribeNexusOperationExecutionResponse(
        run_id=info.run_id,
        info=info,
        input=standalone_operations.scheduled_in(events).input if request.include_input else None,
        long_poll_token=token,
        **standalone_operations.outcome_in(events) if request.include_outcome else {},
    )


async def poll(
    context: HandlerContext, request: api.PollNexusOperationExecutionRequest
) -> api.PollNexusOperationExecutionResponse:
    def has_reached_stage(now: CachedRun) -> bool:
        return standalone_operations.has_started(now.run) if request.wait_stage == _STARTED else now.closed_durably

    cached = await standalone.once(context, request, calls.workflow_id_of(request), has_reached_stage)
    if cached is None:
        return api.PollNexusOperationExecutionResponse()
    events = await context.events.all(cached, 1, await context.runs.commit(cached, lambda run: run.next_event_id))
    outcome = standalone_operations.outcome_in(events)
    return api.PollNexusOperationExecutionResponse(
        run_id=cached.run.run_id,
        wait_stage=_CLOSED if outcome else _STARTED,
        operation_token=standalone_operations.token_in(events),
        **outcome,
    )


async def cancel(
    context: HandlerContext, request: api.RequestCancelNexusOperationExecutionRequest
) -> api.RequestCancelNexusOperationExecutionResponse:
    await standalone.update(context, request, calls.workflow_id_of(request), standalone_operations.request_cancel)
    return api.RequestCancelNexusOperationExecutionResponse()


async def terminate(
    context: HandlerContext, request: api.TerminateNexusOperationExecutionRequest
) -> api.TerminateNexusOperationExecutionResponse:
    await standalone.terminate(context, request, calls.workflow_id_of(request))
    return api.TerminateNexusOperationExecutionResponse()


async def delete(
    context: HandlerContext, request: api.DeleteNexusOperationExecutionRequest
) -> api.DeleteNexusOperationExecutionResponse:
    await standalone.delete(context, request, calls.workflow_id_of(request))
    return api.DeleteNexusOperationExecutionResponse()


HANDLERS: dict[Call[Any, Any], Callable[[HandlerContext, Any], Awaitable[Any]]] = {
    calls.START: start,
    calls.DESCRIBE: describe,
    calls.POLL: poll,
    calls.CANCEL: cancel,
    calls.TERMINATE: terminate,
    calls.DELETE: delete,
}
