"""Successful completion of a workflow task: either all of its commands become events, or none do."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from temporalio.api.command.v1 import Command
from temporalio.api.enums.v1 import WorkflowTaskFailedCause as Cause
from temporalio.api.failure.v1 import Failure, ServerFailureInfo
from temporalio.api.history.v1 import HistoryEvent, WorkflowTaskCompletedEventAttributes
from temporalio.api.update.v1 import Rejection
from temporalio.api.workflowservice.v1 import RespondWorkflowTaskCompletedRequest as Request

from perdure_controller.machine import (
    activities,
    command_checks,
    commands,
    history,
    queries,
    streams,
    updates,
    versioning,
    warnings,
    workflow_tasks,
)
from perdure_controller.machine.command_checks import CheckedCommands
from perdure_controller.machine.facts import TaskCompleted
from perdure_controller.machine.record_format import WorkflowTask
from perdure_controller.machine.state import Run
from perdure_protocol.conversions import duration_ns, serialize
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.items_pb2 import ItemBatch
from perdure_protocol.util.units import SECOND

_MAX_HEARTBEAT_DURATION = 30 * 60 * SECOND
_DEFAULT_STICKY_TIMEOUT = 5 * SECOND
_MAX_DISCARDED_EVENTS = 10


class CompletionResult(Struct):
    # The scheduled event ids of the activities that the worker asked to run itself.
    eager: list[int]
    worker_matches: bool
    # The task was speculative and wrote no events, so the worker must roll it back.
    discarded: bool = False


def complete(
    run: Run,
    task: WorkflowTask,
    request: Request,
    registered: Mapping[str, int],
    *,
    worker_matches: Callable[[], bool],
    new_warnings: Sequence[str] = (),
    defers_updates: bool = False,
    items: Sequence[ItemBatch] = (),
) -> CompletionResult:
    """`worker_matches` is called once the worker's version is recorded, and says if it may have the next task too."""
    forced = request.force_create_new_workflow_task
    is_heartbeat = forced and not request.commands and not request.messages
    if is_heartbeat and run.now - task.first_scheduled_at > _MAX_HEARTBEAT_DURATION:
        workflow_tasks.time_out(run, task)
        raise NotFound("workflow task heartbeat timeout")
    checked = _check(run, task, request, registered, items)
    if items:
        streams.add(run, items)
    if new_warnings:
        warnings.add(run, new_warnings)
    if run.queries:
        for id, result in request.query_results.items():
            queries.answer(run, id, result)

    if task.transient_events and not items and _can_discard(run, task, request, checked.messages):
        _record_update_messages(run, checked.messages)
        outcome = CompletionResult([], worker_matches(), discarded=True)
    else:
        outcome = CompletionResult(_record(run, task, request, checked), worker_matches())
    _set_stickiness(run, request, outcome.worker_matches)

    run.task = None
    run.pages = []
    if defers_updates:
        updates.defer(run)
    if run.admitted and not forced and run.close is None:
        updates.reject_ignored(run)
    if run.close is None:
        if history.flush(run) or forced:
            following = workflow_tasks.schedule(run)
            if is_heartbeat:
                following.first_scheduled_at = task.first_scheduled_at
        elif run.admitted and not defers_updates:
            workflow_tasks.schedule(run, speculative=True)
    return outcome


def _check(
    run: Run, task: WorkflowTask, request: Request, registered: Mapping[str, int], items: Sequence[ItemBatch]
) -> CheckedCommands:
    try:
        if items:
            _check_items(items)
        return command_checks.check(run, task, request, registered)
    except command_checks.BadCommand as bad:
        failure: Failure | None = Failure(message=str(bad), server_failure_info=ServerFailureInfo())
        if bad.cause == Cause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND:
            run.progress.close_attempted = True
            failure = None
        workflow_tasks.fail(run, task, bad.cause, failure, request.identity)
        raise InvalidArgument(str(bad)) from None


def _check_items(items: Sequence[ItemBatch]) -> None:
    try:
        streams.check(items)
    except InvalidArgument as error:
        raise command_checks.BadCommand("PAYLOADS_TOO_LARGE", error.message) from None


def _set_stickiness(run: Run, request: Request, sticks: bool) -> None:
    run.change()
    sticky, progress = request.sticky_attributes, run.progress
    progress.sticky_queue = sticky.worker_task_queue.name if sticks else ""
    progress.sticky_timeout = max(duration_ns(sticky.schedule_to_start_timeout), 0) or _DEFAULT_STICKY_TIMEOUT


def _can_discard(run: Run, task: WorkflowTask, request: Request, messages: dict[str, updates.UpdateMessage]) -> bool:
    # The events between the previous task's completed event and this task's scheduled event.
    carried = task.scheduled_event_id - run.previous_started_event_id - 2
    may_carry = _MAX_DISCARDED_EVENTS if request.capabilities.discard_speculative_workflow_task_with_events else 0
    return (
        task.attempt == 1
        and carried <= may_carry
        and not (request.commands or request.force_create_new_workflow_task or run.buffered)
        and all(isinstance(message.body, Rejection) for message in messages.values())
    )


def _record(run: Run, task: WorkflowTask, request: Request, checked: CheckedCommands) -> list[int]:
    identity, messages = request.identity, checked.messages
    if task.transient_events:
        workflow_tasks.persist_transient(run, task)
    details = _worker_details(run, request)
    fact = TaskCompleted(run.now, task.scheduled_event_id, task.started_event_id, identity, details)
    completed_id = history.add(run, fact)
    run.previous_started_event_id = task.started_event_id
    progress = run.progress
    progress.close_attempted = False
    if progress.HasField("task_failure"):
        progress.ClearField("task_failure")
        run.effects.summary = True

    # The task is still open here, so any event that a command triggers is buffered until after all the commands.
    eager = []
    for command, name, attributes, activity_options in checked.commands:
        is_annotated = command.HasField("user_metadata") or command.event_group_markers
        if activity_options is not None:
            activity = activities.schedule(run, attributes, activity_options, completed_id)
            if attributes.request_eager_execution:
                eager.append(activity.id)
            if is_annotated:
                activity.scheduled.other_fields = serialize(_annotate(HistoryEvent(), command))
        elif name == "protocol_message_command_attributes":
            updates.record(run, messages.pop(attributes.message_id))
        else:
            if name in command_checks.CLOSING:
                _record_update_messages(run, messages)
                history.discard_buffer(run)
            event = commands.record(run, name, attributes, completed_id, identity)
            if is_annotated:
                _annotate(event, command)
    if messages:
        _record_update_messages(run, messages)
    return eager


def _worker_details(run: Run, request: Request) -> bytes:
    """Records the worker's version in the run, and returns what the task's event says of the worker."""
    has_metadata = request.HasField("sdk_metadata") or request.HasField("metering_metadata") or request.binary_checksum
    if not (has_metadata or versioning.is_involved(run, request)):
        return b""
    details = WorkflowTaskCompletedEventAttributes()
    if request.HasField("sdk_metadata"):
        details.sdk_metadata.CopyFrom(request.sdk_metadata)
    if request.HasField("metering_metadata"):
        details.metering_metadata.CopyFrom(request.metering_metadata)
    if request.binary_checksum:
        details.binary_checksum = request.binary_checksum
    versioning.record_worker_version(run, request, details)
    return details.SerializeToString()


def _annotate(event: HistoryEvent, command: Command) -> HistoryEvent:
    if command.HasField("user_metadata"):
        event.user_metadata.CopyFrom(command.user_metadata)
    event.event_group_markers.extend(command.event_group_markers)
    return event


def _record_update_messages(run: Run, messages: dict[str, updates.UpdateMessage]) -> None:
    for message in messages.values():
        updates.record(run, message)
    messages.clear()
