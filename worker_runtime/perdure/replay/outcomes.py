"""The events that resolve a pending command: which command each refers to, and its result or failure."""

from collections.abc import Callable
from typing import Any, NamedTuple

from temporalio.api.enums.v1 import EventType, TimeoutType
from temporalio.api.failure.v1 import Failure as FailureMessage

from perdure.failures import AlreadyStarted, ApplicationError, Failure, read_failure
from perdure.replay.instance import PendingCommand


class Outcome(NamedTuple):
    attributes: str
    command_id: str
    value: Callable[[Any, PendingCommand], object]


def failure_of(event_type: int, attributes: Any) -> FailureMessage:
    """Why a run or an activity ended, from an event that says that it did not complete."""
    name = EventType.Name(EventType.ValueType(event_type))
    if hasattr(attributes, "failure"):
        failure: FailureMessage = attributes.failure
        return failure
    failure = FailureMessage()
    if name.endswith("CANCELED"):
        failure.message = "It was cancelled"
        failure.canceled_failure_info.SetInParent()
    elif name.endswith("TERMINATED"):
        failure.message = f"It was terminated: {getattr(attributes, 'reason', '')}".removesuffix(": ")
        failure.terminated_failure_info.SetInParent()
    else:
        failure.message = "It timed out"
        failure.timeout_failure_info.timeout_type = TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE
    return failure


def _activity_error(event_type: int, attributes: Any, pending: PendingCommand) -> Failure:
    scheduled = pending.command.schedule_activity_task_command_attributes
    failure = FailureMessage(
        message=f"The activity {scheduled.activity_type.name} failed", cause=failure_of(event_type, attributes)
    )
    info = failure.activity_failure_info
    info.activity_type.name, info.activity_id = scheduled.activity_type.name, scheduled.activity_id
    return _wrapped(failure, info, attributes, "scheduled_event_id")


def _child_error(event_type: int, attributes: Any, pending: PendingCommand) -> Failure:
    failure = FailureMessage(
        message=f"The child workflow {attributes.workflow_execution.workflow_id} failed",
        cause=failure_of(event_type, attributes),
    )
    info = failure.child_workflow_execution_failure_info
    info.workflow_execution.CopyFrom(attributes.workflow_execution)
    info.workflow_type.CopyFrom(attributes.workflow_type)
    return _wrapped(failure, info, attributes, "initiated_event_id")


def _wrapped(failure: FailureMessage, info: Any, attributes: Any, command_id: str) -> Failure:
    for field in (command_id, "started_event_id", "retry_state"):
        setattr(info, field, getattr(attributes, field, 0))
    return read_failure(failure)


def _external_failure(attributes: Any, workflow_id: str) -> Failure:
    """Why another workflow could not be started, signalled or cancelled."""
    cause = attributes.DESCRIPTOR.fields_by_name["cause"].enum_type.values_by_number[attributes.cause].name
    if cause.endswith("WORKFLOW_ALREADY_EXISTS"):
        return AlreadyStarted(f"The workflow id {workflow_id} is taken.")
    if cause.endswith("NAMESPACE_NOT_FOUND"):
        message = f"The call to {workflow_id} is not allowed by that namespace's WorkflowAccessPolicy."
        return ApplicationError(message, type="PermissionDenied", non_retryable=True)
    if cause.endswith("WORKFLOW_EXECUTION_NOT_FOUND"):
        message = f"There is no open workflow with the id {workflow_id}."
        return ApplicationError(message, type="NotFound", non_retryable=True)
    return ApplicationError(f"The call to {workflow_id} was refused: {cause}", non_retryable=True)


def _not_started(attributes: Any, pending: PendingCommand) -> Failure:
    return _external_failure(attributes, attributes.workflow_id)


def _not_delivered(attributes: Any, pending: PendingCommand) -> Failure:
    return _external_failure(attributes, attributes.workflow_execution.workflow_id)


def _entry(name: str, command_id: str, value: Callable[[Any, PendingCommand], object]) -> dict[int, Outcome]:
    return {EventType.Value(f"EVENT_TYPE_{name.upper()}"): Outcome(f"{name}_event_attributes", command_id, value)}


def _failing(name: str, command_id: str, error: Callable[[int, Any, PendingCommand], Failure]) -> dict[int, Outcome]:
    event_type = EventType.Value(f"EVENT_TYPE_{name.upper()}")
    return _entry(name, command_id, lambda attributes, pending: error(event_type, attributes, pending))


def _result(attributes: Any, pending: PendingCommand) -> object:
    return attributes.result


def _nothing(attributes: Any, pending: PendingCommand) -> None:
    return None


OUTCOMES = {
    **_entry("timer_fired", "started_event_id", _nothing),
    **_entry("activity_task_completed", "scheduled_event_id", _result),
    **_failing("activity_task_failed", "scheduled_event_id", _activity_error),
    **_failing("activity_task_timed_out", "scheduled_event_id", _activity_error),
    **_failing("activity_task_canceled", "scheduled_event_id", _activity_error),
    **_entry("start_child_workflow_execution_failed", "initiated_event_id", _not_started),
    **_entry("child_workflow_execution_completed", "initiated_event_id", _result),
    **_failing("child_workflow_execution_failed", "initiated_event_id", _child_error),
    **_failing("child_workflow_execution_canceled", "initiated_event_id", _child_error),
    **_failing("child_workflow_execution_timed_out", "initiated_event_id", _child_error),
    **_failing("child_workflow_execution_terminated", "initiated_event_id", _child_error),
    **_entry("external_workflow_execution_signaled", "initiated_event_id", _nothing),
    **_entry("signal_external_workflow_execution_failed", "initiated_event_id", _not_delivered),
    **_entry("external_workflow_execution_cancel_requested", "initiated_event_id", _nothing),
    **_entry("request_cancel_external_workflow_execution_failed", "initiated_event_id", _not_delivered),
}
