"""Each command that has passed its checks becomes exactly one event."""

from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history import v1 as events

from perdure_controller.machine import activities, children, history, nexus_operations, timers, workflow_close
from perdure_controller.machine.state import Run
from perdure_protocol.conversions import convert

# These events are plain copies of their commands.
_PLAIN = {
    "start_timer_command_attributes": events.TimerStartedEventAttributes,
    "record_marker_command_attributes": events.MarkerRecordedEventAttributes,
    "cancel_workflow_execution_command_attributes": events.WorkflowExecutionCanceledEventAttributes,
    "upsert_workflow_search_attributes_command_attributes": events.UpsertWorkflowSearchAttributesEventAttributes,
    "modify_workflow_properties_command_attributes": events.WorkflowPropertiesModifiedEventAttributes,
}


def record(run: Run, name: str, attributes: Any, completed_id: int, identity: str) -> events.HistoryEvent:
    match name:
        case "complete_workflow_execution_command_attributes":
            result = attributes.result if attributes.HasField("result") else None
            return workflow_close.complete(run, result, completed_id)
        case "fail_workflow_execution_command_attributes":
            return workflow_close.fail(run, attributes.failure, completed_id)
        case "continue_as_new_workflow_execution_command_attributes":
            return workflow_close.continue_as_new(run, attributes, completed_id)
        case "request_cancel_activity_task_command_attributes":
            return activities.request_cancel(run, attributes.scheduled_event_id, completed_id)
        case "cancel_timer_command_attributes":
            return timers.cancel(run, attributes.timer_id, completed_id, identity)
        case "start_child_workflow_execution_command_attributes":
            return children.initiate(run, attributes, completed_id)
        case "schedule_nexus_operation_command_attributes":
            return nexus_operations.schedule(run, attributes, completed_id)
        case "request_cancel_nexus_operation_command_attributes":
            return nexus_operations.request_cancel(run, attributes.scheduled_event_id, completed_id)
        case "signal_external_workflow_execution_command_attributes":
            kind: type = events.SignalExternalWorkflowExecutionInitiatedEventAttributes
            overrides = {"namespace": attributes.namespace or run.namespace, "workflow_execution": attributes.execution}
        case "request_cancel_external_workflow_execution_command_attributes":
            kind = events.RequestCancelExternalWorkflowExecutionInitiatedEventAttributes
            execution = convert(attributes, WorkflowExecution)
            overrides = {"namespace": attributes.namespace or run.namespace, "workflow_execution": execution}
        case _:
            kind, overrides = _PLAIN[name], {}
    return history.append(run, convert(attributes, kind, workflow_task_completed_event_id=completed_id, **overrides))
