"""Requests to an open run: signal, cancel, pause, unpause and update options."""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history import v1 as events
from temporalio.api.workflowservice import v1 as api

from perdure_controller.machine import history, history_limits, workflow_tasks
from perdure_controller.machine.receipts import is_duplicate
from perdure_controller.machine.state import Run
from perdure_protocol import limits
from perdure_protocol.conversions import convert
from perdure_protocol.proto.roles_pb2 import Parent


class WorkflowBusy(Exception):
    """The run cannot accept the request until its current workflow task ends. Nothing was changed."""


def signal(run: Run, request: api.SignalWorkflowExecutionRequest, sender: WorkflowExecution | None = None) -> None:
    if is_duplicate(run, request.request_id):
        return
    run.check_is_workflow()
    run.check_open()
    size = request.ByteSize()
    history_limits.check_message(run, size)
    run.check_not_held_back()
    task = run.task
    # Without this wait, a stream of signals would fail every attempt to close or to continue as new.
    if task and task.started_event_id and (run.progress.close_attempted or len(run.buffered) >= limits.BUFFERED_EVENTS):
        raise WorkflowBusy
    signaled = convert(request, events.WorkflowExecutionSignaledEventAttributes, external_workflow_execution=sender)
    if not signaled.request_id:
        # A reset deduplicates the signals that it reapplies by request id.
        signaled.request_id = f"{run.run_id}/{run.transitions}"
    history_limits.count_event(run, size)
    workflow_tasks.notify(run, signaled).links.extend(request.links)


def request_cancel(
    run: Run,
    request: api.RequestCancelWorkflowExecutionRequest,
    sender: Parent | None = None,
    *,
    close_if_not_begun: bool = False,
) -> None:
    run.check_is_workflow()
    run.check_not_staged()
    if run.close is not None or run.cancel_requested:
        return
    attributes = events.WorkflowExecutionCancelRequestedEventAttributes(cause=request.reason, identity=request.identity)
    if sender:
        attributes.external_workflow_execution.CopyFrom(sender.execution)
        attributes.external_initiated_event_id = sender.initiated_event_id
    workflow_tasks.receive(run, attributes).links.extend(request.links)
    need_not_wait = run.queued or (close_if_not_begun and not run.options.continued_execution_run_id)
    if need_not_wait and not run.previous_started_event_id:
        # None of its code has run, so it has nothing to clean up, and needs neither a permit nor a worker.
        workflow_tasks.force_fail(run)
        history.append(run, events.WorkflowExecutionCanceledEventAttributes())
    else:
        workflow_tasks.skip_start_delay(run)


def pause(run: Run, request: api.PauseWorkflowExecutionRequest) -> None:
    """Running tasks continue, and their results are kept. No new task starts."""
    run.check_open()
    if not run.paused and not is_duplicate(run, request.request_id):
        history_limits.check_commands(run, 0)
        event = workflow_tasks.receive(run, convert(request, events.WorkflowExecutionPausedEventAttributes))
        event.worker_may_ignore = True


def unpause(run: Run, request: api.UnpauseWorkflowExecutionRequest) -> None:
    run.check_open()
    if run.paused and not is_duplicate(run, request.request_id):
        event = workflow_tasks.receive(run, convert(request, events.WorkflowExecutionUnpausedEventAttributes))
        event.worker_may_ignore = True
        run.offer_tasks_again()


def update_options(run: Run, options: events.WorkflowExecutionOptionsUpdatedEventAttributes) -> None:
    run.check_open()
    history_limits.check_commands(run, 0)
    workflow_tasks.receive(run, options).worker_may_ignore = True
    if not options.attached_request_id:
        workflow_tasks.clear_sticky(run)
        run.offer_tasks_again()
