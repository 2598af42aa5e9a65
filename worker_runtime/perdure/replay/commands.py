"""Maps commands to the events that record them, and reports where a replay diverges from its history."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from temporalio.api.enums.v1 import CommandType, EventType
from temporalio.api.history.v1 import HistoryEvent

from perdure.replay.errors import NondeterminismError, SourceLocation, describe_location
from perdure.replay.instance import PendingCommand

ACTIVITY = CommandType.COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK
TIMER = CommandType.COMMAND_TYPE_START_TIMER
CHILD = CommandType.COMMAND_TYPE_START_CHILD_WORKFLOW_EXECUTION
SIGNAL = CommandType.COMMAND_TYPE_SIGNAL_EXTERNAL_WORKFLOW_EXECUTION
CANCEL_ACTIVITY = CommandType.COMMAND_TYPE_REQUEST_CANCEL_ACTIVITY_TASK
CANCEL_RUN = CommandType.COMMAND_TYPE_REQUEST_CANCEL_EXTERNAL_WORKFLOW_EXECUTION
MESSAGE = CommandType.COMMAND_TYPE_PROTOCOL_MESSAGE

WITH_OUTCOME = frozenset([ACTIVITY, TIMER, CHILD, SIGNAL, CANCEL_RUN])


class CommandKind(NamedTuple):
    command: int
    description: str
    # What must be equal in the command and in the event. Arguments and options may change freely.
    of_command: Callable[[Any], object] = lambda command: ""
    of_event: Callable[[Any], object] = lambda event: ""


def _kind(event: str, command: str, description: str, key: str = "") -> dict[int, CommandKind]:
    """`key` is the attribute, if any, on which the command and its event must agree."""
    kind = CommandKind(CommandType.Value(f"COMMAND_TYPE_{command.upper()}"), description)
    if key:
        of_command = attrgetter(f"{command}_command_attributes.{key}")
        kind = kind._replace(of_command=of_command, of_event=attrgetter(f"{event}_event_attributes.{key}"))
    return {EventType.Value(f"EVENT_TYPE_{event.upper()}"): kind}


_UPDATE = CommandKind(MESSAGE, "answer the update", attrgetter("protocol_message_command_attributes.message_id"))
BY_EVENT: dict[int, CommandKind] = {
    **_kind("activity_task_scheduled", "schedule_activity_task", "run the activity", "activity_type.name"),
    **_kind(
        "activity_task_cancel_requested",
        "request_cancel_activity_task",
        "cancel the activity of event",
        "scheduled_event_id",
    ),
    **_kind("timer_started", "start_timer", "start a timer"),
    **_kind("timer_canceled", "cancel_timer", "cancel the timer", "timer_id"),
    **_kind(
        "start_child_workflow_execution_initiated",
        "start_child_workflow_execution",
        "start the child workflow",
        "workflow_type.name",
    ),
    **_kind(
        "signal_external_workflow_execution_initiated",
        "signal_external_workflow_execution",
        "send the signal",
        "signal_name",
    ),
    **_kind(
        "request_cancel_external_workflow_execution_initiated",
        "request_cancel_external_workflow_execution",
        "cancel a workflow",
    ),
    **_kind("upsert_workflow_search_attributes", "upsert_workflow_search_attributes", "set search attributes"),
    **_kind("workflow_properties_modified", "modify_workflow_properties", "set the memo"),
    **_kind("workflow_execution_completed", "complete_workflow_execution", "complete the run"),
    **_kind("workflow_execution_failed", "fail_workflow_execution", "fail the run"),
    **_kind("workflow_execution_canceled", "cancel_workflow_execution", "end the run as cancelled"),
    **_kind("workflow_execution_continued_as_new", "continue_as_new_workflow_execution", "continue as new"),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED: _UPDATE._replace(
        of_event=lambda event: (
            f"{event.workflow_execution_update_accepted_event_attributes.protocol_instance_id}/accept"
        )
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_COMPLETED: _UPDATE._replace(
        of_event=lambda event: f"{event.workflow_execution_update_completed_event_attributes.meta.update_id}/complete"
    ),
}
_BY_COMMAND = {kind.command: kind for kind in BY_EVENT.values()}


def matches(pending: PendingCommand, event: HistoryEvent) -> bool:
    kind = BY_EVENT[event.event_type]
    return pending.kind == kind.command and kind.of_command(pending.command) == kind.of_event(event)


def divergence(
    event_id: int, event: HistoryEvent | None, pending: PendingCommand | None, location: SourceLocation | None
) -> NondeterminismError:
    recorded = "no further command"
    if event is not None:
        kind = BY_EVENT[event.event_type]
        recorded = f'"{kind.description} {kind.of_event(event)}'.rstrip() + '"'
    attempted = "asked for nothing more, and waits"
    if pending is not None:
        kind = _BY_COMMAND[pending.kind]
        location = pending.location or location
        attempted = f'tried to "{kind.description} {kind.of_command(pending.command)}'.rstrip() + '"'
    return NondeterminismError(
        f"The code diverged from the history at event {event_id}. The history has {recorded}, but the code "
        f"{attempted} at {describe_location(location)}. "
        "Restore the code, or put the change behind perdure.patched()."
    )
