"""Which event each command becomes, and how a replay tells that they differ."""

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
    words: str
    # What must be equal in the command and in the event. Arguments and options may change freely.
    of_command: Callable[[Any], object] = lambda command: ""
    of_event: Callable[[Any], object] = lambda event: ""


def _named(command: int, words: str, command_field: str, event_field: str, name: str) -> CommandKind:
    return CommandKind(
        command,
        words,
        attrgetter(f"{command_field}_command_attributes.{name}"),
        attrgetter(f"{event_field}_event_attributes.{name}"),
    )


BY_EVENT: dict[int, CommandKind] = {
    EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED: _named(
        ACTIVITY, "run the activity", "schedule_activity_task", "activity_task_scheduled", "activity_type.name"
    ),
    EventType.EVENT_TYPE_ACTIVITY_TASK_CANCEL_REQUESTED: _named(
        CANCEL_ACTIVITY,
        "cancel the activity of event",
        "request_cancel_activity_task",
        "activity_task_cancel_requested",
        "scheduled_event_id",
    ),
    EventType.EVENT_TYPE_TIMER_STARTED: CommandKind(TIMER, "start a timer"),
    EventType.EVENT_TYPE_TIMER_CANCELED: _named(
        CommandType.COMMAND_TYPE_CANCEL_TIMER, "cancel the timer", "cancel_timer", "timer_canceled", "timer_id"
    ),
    EventType.EVENT_TYPE_START_CHILD_WORKFLOW_EXECUTION_INITIATED: _named(
        CHILD,
        "start the child workflow",
        "start_child_workflow_execution",
        "start_child_workflow_execution_initiated",
        "workflow_type.name",
    ),
    EventType.EVENT_TYPE_SIGNAL_EXTERNAL_WORKFLOW_EXECUTION_INITIATED: _named(
        SIGNAL,
        "send the signal",
        "signal_external_workflow_execution",
        "signal_external_workflow_execution_initiated",
        "signal_name",
    ),
    EventType.EVENT_TYPE_REQUEST_CANCEL_EXTERNAL_WORKFLOW_EXECUTION_INITIATED: CommandKind(
        CANCEL_RUN, "cancel a workflow"
    ),
    EventType.EVENT_TYPE_UPSERT_WORKFLOW_SEARCH_ATTRIBUTES: CommandKind(
        CommandType.COMMAND_TYPE_UPSERT_WORKFLOW_SEARCH_ATTRIBUTES, "set search attributes"
    ),
    EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED: CommandKind(
        CommandType.COMMAND_TYPE_MODIFY_WORKFLOW_PROPERTIES, "set the memo"
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED: CommandKind(
        MESSAGE,
        "answer the update",
        attrgetter("protocol_message_command_attributes.message_id"),
        lambda event: f"{event.workflow_execution_update_accepted_event_attributes.protocol_instance_id}/accept",
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_COMPLETED: CommandKind(
        MESSAGE,
        "answer the update",
        attrgetter("protocol_message_command_attributes.message_id"),
        lambda event: f"{event.workflow_execution_update_completed_event_attributes.meta.update_id}/complete",
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED: CommandKind(
        CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION, "complete the run"
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_FAILED: CommandKind(
        CommandType.COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION, "fail the run"
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CANCELED: CommandKind(
        CommandType.COMMAND_TYPE_CANCEL_WORKFLOW_EXECUTION, "end the run as cancelled"
    ),
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW: CommandKind(
        CommandType.COMMAND_TYPE_CONTINUE_AS_NEW_WORKFLOW_EXECUTION, "continue as new"
    ),
}
_BY_COMMAND = {kind.command: kind for kind in BY_EVENT.values()}


def matches(step: PendingCommand, event: HistoryEvent) -> bool:
    kind = BY_EVENT[event.event_type]
    return step.kind == kind.command and kind.of_command(step.command) == kind.of_event(event)


def divergence(
    event_id: int, event: HistoryEvent | None, step: PendingCommand | None, site: SourceLocation | None
) -> NondeterminismError:
    recorded = "no further command"
    if event is not None:
        kind = BY_EVENT[event.event_type]
        recorded = f'"{kind.words} {kind.of_event(event)}'.rstrip() + '"'
    attempted = "asked for nothing more, and waits"
    if step is not None:
        kind = _BY_COMMAND[step.kind]
        attempted = f'tried to "{kind.words} {kind.of_command(step.command)}'.rstrip() + '"'
    return NondeterminismError(
        f"The code diverged from the history at event {event_id}. The history has {recorded}, but the code "
        f"{attempted} at {describe_location((step and step.site) or site)}. "
        "Restore the code, or put the change behind perdure.patched()."
    )
