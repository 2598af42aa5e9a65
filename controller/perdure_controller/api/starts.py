"""Starting a run: alone, with a signal, or as another run's child."""

from collections.abc import Callable
from typing import NamedTuple

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy as Conflict
from temporalio.api.enums.v1 import WorkflowIdReusePolicy as Reuse
from temporalio.api.history.v1 import WorkflowExecutionOptionsUpdatedEventAttributes
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import Context
from perdure_controller.cron import next_cron_time
from perdure_controller.host import deduplication
from perdure_controller.host.deduplication import earlier_start
from perdure_controller.host.residents import Resident, Workflow
from perdure_controller.host.runs import Confirmed
from perdure_controller.machine import (
    closing,
    crossing,
    describing,
    places,
    receipts,
    signals,
    starting,
    transfer,
    workflow_tasks,
)
from perdure_controller.machine.starting import Admission
from perdure_controller.machine.state import Run
from perdure_protocol import search_attributes
from perdure_protocol.errors import AlreadyExists, InvalidArgument, PermissionDenied
from perdure_protocol.proto.roles_pb2 import StartChildRequest
from perdure_protocol.protos import recast
from perdure_protocol.request_ids import parse_keyed_id
from perdure_protocol.signal_backlog import BACKLOG_HEADER
from perdure_protocol.validation import UNSUPPORTED_AT_START, check_fields, check_name, check_start
from perdure_protocol.versions import version_name


class Begun(NamedTuple):
    resident: Resident
    started: bool


async def start(context: Context, request: api.StartWorkflowExecutionRequest) -> api.StartWorkflowExecutionResponse:
    ticket = await context.intake.enter()
    try:
        return await _start(context, request)
    finally:
        context.intake.leave(ticket)


async def _start(
    context: Context, request: api.StartWorkflowExecutionRequest, child: StartChildRequest | None = None
) -> api.StartWorkflowExecutionResponse:
    runs = context.runs
    await prepare(context, request)
    workflow, current = await runs.open(request.namespace, request.workflow_id)
    if run_id := earlier_start(workflow, request.request_id):
        await runs.confirm(workflow)
        return api.StartWorkflowExecutionResponse(
            run_id=run_id, first_execution_run_id=run_id, started=True, status=Status.WORKFLOW_EXECUTION_STATUS_RUNNING
        )
    eager: list[transfer.Dispatched] = []

    def first_steps(run: Run) -> None:
        workflow_tasks.wake(run)
        if (
            request.request_eager_execution
            and run.task
            and not run.queued
            and context.placement.suits(run, request.eager_worker_deployment_options)
        ):
            run.options.eager_execution_accepted = True
            workflow_tasks.start(run, run.task, request.identity, "")
            eager.append(transfer.workflow_task(run, run.task, partial=False))

    async with Confirmed(runs, workflow):
        begun = begin(context, workflow, current, request, first_steps, child)
        response = respond(begun)
    if eager:
        response.eager_workflow_task.CopyFrom(await context.events.attach(begun.resident, eager[0]))
    return response


async def start_child(context: Context, request: StartChildRequest) -> api.StartWorkflowExecutionResponse:
    child = request.start
    caller = request.parent.namespace
    if crossing.oversteps(caller, child) or not context.may_cross(
        caller, child.namespace, "start", child.workflow_type.name
    ):
        raise PermissionDenied(f"Namespace {child.namespace} does not allow this start.")
    pinned = version_name(request.pinned_version)
    if not context.deployments.polls(child.namespace, child.task_queue.name, transfer.WORKFLOW, pinned):
        request.ClearField("pinned_version")
    await context.runs.recall(child.namespace, child.workflow_id, child.request_id)
    if keyed := parse_keyed_id(child.request_id):
        child.request_id = keyed.key
    return await _start(context, child, request)


async def signal_with_start(
    context: Context, request: api.SignalWithStartWorkflowExecutionRequest
) -> api.SignalWithStartWorkflowExecutionResponse:
    check_name("signal_name", request.signal_name)
    check_fields(request, UNSUPPORTED_AT_START)
    if request.workflow_id_conflict_policy == Conflict.WORKFLOW_ID_CONFLICT_POLICY_FAIL:
        raise InvalidArgument("Signal-with-start cannot have the id conflict policy FAIL.")
    asked = recast(request, api.StartWorkflowExecutionRequest)
    if asked.workflow_id_reuse_policy != Reuse.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING:
        asked.workflow_id_conflict_policy = (
            asked.workflow_id_conflict_policy or Conflict.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING
        )
    await prepare(context, asked)
    signal = recast(request, api.SignalWorkflowExecutionRequest, input=request.signal_input)

    def deliver(run: Run) -> None:
        signals.signal(run, signal)

    runs = context.runs
    while True:
        workflow, current = await runs.open(request.namespace, request.workflow_id)
        if run_id := earlier_start(workflow, request.request_id):
            await runs.confirm(workflow)
            return api.SignalWithStartWorkflowExecutionResponse(
                run_id=run_id, first_execution_run_id=run_id, started=True
            )
        try:
            async with Confirmed(runs, workflow):
                if current and receipts.has_seen(current.run, request.request_id):
                    begun = Begun(current, started=False)
                else:
                    begun = begin(context, workflow, current, asked, deliver)
                    if not begun.started:
                        runs.apply(begun.resident, deliver)
                        runs.apply(begun.resident, workflow_tasks.begin_now)
                return recast(respond(begun), api.SignalWithStartWorkflowExecutionResponse)
        except signals.Busy:
            await runs.outwait_task(begun.resident)


async def prepare(context: Context, request: api.StartWorkflowExecutionRequest) -> None:
    check_start(request)
    if request.HasField("header") and BACKLOG_HEADER in request.header.fields:
        # A worker would read the signals of whichever workflow it names.
        raise InvalidArgument(f"The header {BACKLOG_HEADER} is reserved for continue-as-new.")
    if request.cron_schedule:
        next_cron_time(request.cron_schedule, context.runs.clock.now())
    namespace = await context.namespaces.get(request.namespace)
    if request.HasField("search_attributes"):
        if (
            not request.search_attributes.indexed_fields.keys()
            <= namespace.search_attributes.keys() | search_attributes.PREDEFINED.keys()
        ):
            namespace = await context.namespaces.refresh(request.namespace)
        search_attributes.stamp(request.search_attributes, namespace.search_attributes)


def begin(
    context: Context,
    workflow: Workflow,
    current: Resident | None,
    request: api.StartWorkflowExecutionRequest,
    first_steps: Callable[[Run], None],
    child: StartChildRequest | None = None,
) -> Begun:
    """Applies the id policies. A new run takes its first steps in the same transition; the caller commits."""
    runs = context.runs
    try:
        if child and deduplication.was_refused(workflow, request.request_id):
            raise AlreadyExists(f"The workflow id {workflow.id} was taken when this child was first asked for.")
        admission = starting.admit(current.run if current else None, request)
    except AlreadyExists:
        if child:
            deduplication.remember_refusal(workflow, request.request_id, runs.clock.now())
        raise
    if current and admission is Admission.USE_EXISTING:
        if request.on_conflict_options.attach_request_id:
            attached = WorkflowExecutionOptionsUpdatedEventAttributes(attached_request_id=request.request_id)
            runs.apply(current, lambda run: signals.update_options(run, attached))
            deduplication.remember_start(workflow, request.request_id, current.run.run_id, current.run.now)
        return Begun(current, started=False)
    context.check_space(workflow.namespace, workflow.id, child.parent.root.workflow_id if child else "")
    run = starting.start(request, context.new_run_id(), runs.clock.now(), child)
    places.queue_up(run, context.policies.rules(run.namespace))
    first_steps(run)
    if current and admission is Admission.REPLACE:
        ending = api.TerminateWorkflowExecutionRequest(
            reason=f"terminated by the start of run {run.run_id}", identity="history-service"
        )
        runs.apply(current, lambda old: closing.terminate(old, ending))
    return Begun(runs.adopt(workflow, run, request.request_id), started=True)


def respond(begun: Begun) -> api.StartWorkflowExecutionResponse:
    run = begun.resident.run
    return api.StartWorkflowExecutionResponse(
        run_id=run.run_id,
        first_execution_run_id=run.options.first_execution_run_id,
        started=begun.started,
        status=describing.status(run),
    )
