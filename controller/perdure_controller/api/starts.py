"""Starting a run: alone, with a signal, or as another run's child."""

from collections.abc import Callable
from typing import NamedTuple

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy as Conflict
from temporalio.api.enums.v1 import WorkflowIdReusePolicy as Reuse
from temporalio.api.history.v1 import WorkflowExecutionOptionsUpdatedEventAttributes
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import (
    cross_namespace,
    permits,
    receipts,
    signals,
    transfer,
    views,
    workflow_close,
    workflow_start,
    workflow_tasks,
)
from perdure_controller.machine.cron import next_cron_time
from perdure_controller.machine.state import Run
from perdure_controller.machine.workflow_start import StartDecision
from perdure_controller.shard import deduplication
from perdure_controller.shard.cached_run import CachedRun, WorkflowEntry
from perdure_controller.shard.deduplication import find_duplicate_start
from perdure_controller.shard.runs import CommitBarrier
from perdure_protocol import search_attributes
from perdure_protocol.conversions import convert
from perdure_protocol.errors import AlreadyExists, InvalidArgument, PermissionDenied
from perdure_protocol.proto.roles_pb2 import StartChildRequest
from perdure_protocol.request_ids import parse_keyed_id
from perdure_protocol.signal_backlog import BACKLOG_HEADER
from perdure_protocol.validation import UNSUPPORTED_AT_START, check_fields, check_name, check_start
from perdure_protocol.versions import version_name


class StartResult(NamedTuple):
    cached: CachedRun
    started: bool


async def start(
    context: HandlerContext, request: api.StartWorkflowExecutionRequest
) -> api.StartWorkflowExecutionResponse:
    ticket = await context.start_limiter.enter()
    try:
        return await _start(context, request)
    finally:
        context.start_limiter.leave(ticket)


async def _start(
    context: HandlerContext, request: api.StartWorkflowExecutionRequest, child: StartChildRequest | None = None
) -> api.StartWorkflowExecutionResponse:
    runs = context.runs
    await prepare(context, request)
    workflow, current = await runs.open(request.namespace, request.workflow_id)
    if run_id := find_duplicate_start(workflow, request.request_id):
        await runs.wait_durable(workflow)
        return api.StartWorkflowExecutionResponse(
            run_id=run_id, first_execution_run_id=run_id, started=True, status=Status.WORKFLOW_EXECUTION_STATUS_RUNNING
        )
    eager: list[transfer.DispatchedTask] = []

    def initialize(run: Run) -> None:
        workflow_tasks.ensure_scheduled(run)
        if (
            request.request_eager_execution
            and run.task
            and not run.queued
            and context.version_router.worker_matches(run, request.eager_worker_deployment_options)
        ):
            run.options.eager_execution_accepted = True
            workflow_tasks.start(run, run.task, request.identity, "")
            eager.append(transfer.workflow_task(run, run.task, partial=False))

    async with CommitBarrier(runs, workflow):
        result = begin(context, workflow, current, request, initialize, child)
        response = respond(result)
    if eager:
        response.eager_workflow_task.CopyFrom(await context.events.response_with_history(result.cached, eager[0]))
    return response


async def start_child(context: HandlerContext, request: StartChildRequest) -> api.StartWorkflowExecutionResponse:
    child = request.start
    caller = request.parent.namespace
    if cross_namespace.is_privileged_start(caller, child) or not context.allows_cross_namespace(
        caller, child.namespace, "start", child.workflow_type.name
    ):
        raise PermissionDenied(f"Namespace {child.namespace} does not allow this start.")
    pinned = version_name(request.pinned_version)
    if not context.deployments.polls(child.namespace, child.task_queue.name, transfer.WORKFLOW, pinned):
        request.ClearField("pinned_version")
    await context.runs.load_old_receipts(child.namespace, child.workflow_id, child.request_id)
    if keyed := parse_keyed_id(child.request_id):
        child.request_id = keyed.key
    return await _start(context, child, request)


async def signal_with_start(
    context: HandlerContext, request: api.SignalWithStartWorkflowExecutionRequest
) -> api.SignalWithStartWorkflowExecutionResponse:
    check_name("signal_name", request.signal_name)
    check_fields(request, UNSUPPORTED_AT_START)
    if request.workflow_id_conflict_policy == Conflict.WORKFLOW_ID_CONFLICT_POLICY_FAIL:
        raise InvalidArgument("Signal-with-start cannot have the id conflict policy FAIL.")
    start_request = convert(request, api.StartWorkflowExecutionRequest)
    terminates = start_request.workflow_id_reuse_policy == Reuse.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING
    if not terminates and not start_request.workflow_id_conflict_policy:
        start_request.workflow_id_conflict_policy = Conflict.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING
    await prepare(context, start_request)
    signal = convert(request, api.SignalWorkflowExecutionRequest, input=request.signal_input)

    def deliver(run: Run) -> None:
        signals.signal(run, signal)

    runs = context.runs
    while True:
        workflow, current = await runs.open(request.namespace, request.workflow_id)
        if run_id := find_duplicate_start(workflow, request.request_id):
            await runs.wait_durable(workflow)
            return api.SignalWithStartWorkflowExecutionResponse(
                run_id=run_id, first_execution_run_id=run_id, started=True
            )
        try:
            async with CommitBarrier(runs, workflow):
                if current and receipts.is_duplicate(current.run, request.request_id):
                    result = StartResult(current, started=False)
                else:
                    result = begin(context, workflow, current, start_request, deliver)
                    if not result.started:
                        runs.apply(result.cached, deliver)
                        runs.apply(result.cached, workflow_tasks.skip_start_delay)
                return convert(respond(result), api.SignalWithStartWorkflowExecutionResponse)
        except signals.WorkflowBusy:
            await runs.wait_for_task_end(result.cached)


async def prepare(context: HandlerContext, request: api.StartWorkflowExecutionRequest) -> None:
    check_start(request)
    if request.HasField("header") and BACKLOG_HEADER in request.header.fields:
        # With a forged header, a worker would read another workflow's signals.
        raise InvalidArgument(f"The header {BACKLOG_HEADER} is reserved for continue-as-new.")
    if request.cron_schedule:
        next_cron_time(request.cron_schedule, context.runs.clock.now())
    namespace = await context.namespaces.get(request.namespace)
    if request.HasField("search_attributes"):
        known = namespace.search_attributes.keys() | search_attributes.PREDEFINED.keys()
        if not known.issuperset(request.search_attributes.indexed_fields):
            namespace = await context.namespaces.refresh(request.namespace)
        search_attributes.validate_and_type(request.search_attributes, namespace.search_attributes)


def begin(
    context: HandlerContext,
    workflow: WorkflowEntry,
    current: CachedRun | None,
    request: api.StartWorkflowExecutionRequest,
    initialize: Callable[[Run], None],
    child: StartChildRequest | None = None,
) -> StartResult:
    """Applies the id policies. A new run is passed to `initialize` in the same transition. The caller commits."""
    runs = context.runs
    try:
        if child and deduplication.was_refused(workflow, request.request_id):
            raise AlreadyExists(f"The workflow id {workflow.id} was taken when this child was first asked for.")
        decision = workflow_start.apply_id_policies(current.run if current else None, request)
    except AlreadyExists:
        if child:
            deduplication.remember_refusal(workflow, request.request_id, runs.clock.now())
        raise
    if current and decision is StartDecision.USE_EXISTING:
        if request.on_conflict_options.attach_request_id:
            attached = WorkflowExecutionOptionsUpdatedEventAttributes(attached_request_id=request.request_id)
            runs.apply(current, lambda run: signals.update_options(run, attached))
            deduplication.remember_start(workflow, request.request_id, current.run.run_id, current.run.now)
        return StartResult(current, started=False)
    context.check_space(workflow.namespace, workflow.id, child.parent.root.workflow_id if child else "")
    run = workflow_start.start(request, context.new_run_id(), runs.clock.now(), child)
    permits.request_permits(run, context.policies.rules(run.namespace))
    initialize(run)
    if current and decision is StartDecision.REPLACE:
        termination = api.TerminateWorkflowExecutionRequest(
            reason=f"terminated by the start of run {run.run_id}", identity="history-service"
        )
        runs.apply(current, lambda old: workflow_close.terminate(old, termination))
    return StartResult(runs.add_current_run(workflow, run, request.request_id), started=True)


def respond(result: StartResult) -> api.StartWorkflowExecutionResponse:
    run = result.cached.run
    return api.StartWorkflowExecutionResponse(
        run_id=run.run_id,
        first_execution_run_id=run.options.first_execution_run_id,
        started=result.started,
        status=views.status(run),
    )
