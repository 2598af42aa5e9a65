"""How a run's description shows its pending Nexus operations and its completion callbacks."""

from collections.abc import Iterator
from typing import Any

from temporalio.api.enums.v1 import CallbackState, NexusOperationCancellationState, PendingNexusOperationState
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow import v1 as info

from perdure_controller.machine import callbacks
from perdure_controller.machine.state import OperationState, Run, is_callback_key
from perdure_protocol.conversions import convert, optional_timestamp, timestamp


def pending_operation(operation: OperationState) -> info.PendingNexusOperationInfo:
    state = "STARTED" if operation.started else _task_state(operation)
    return convert(
        operation.options,
        info.PendingNexusOperationInfo,
        scheduled_event_id=operation.id,
        scheduled_time=operation.scheduled.event_time,
        state=PendingNexusOperationState.Value(f"PENDING_NEXUS_OPERATION_STATE_{state}"),
        operation_token=operation.token,
        cancellation_info=_cancellation(operation),
        **({"attempt": 1} if operation.started else _attempts(operation)),
    )


def callback_infos(run: Run) -> Iterator[info.CallbackInfo]:
    unsent = {id(callbacks.at_key(run, key)[1]) for key in run.outbox if is_callback_key(key)}
    for update_id, held in sorted(run.callbacks.items()):
        trigger = info.CallbackInfo.Trigger()
        if update_id == callbacks.WORKFLOW:
            trigger.workflow_closed.SetInParent()
        else:
            trigger.update_workflow_execution_completed.update_id = update_id
        was_due = callbacks.have_been_due(run, update_id)
        for callback in held:
            state = "SCHEDULED" if id(callback) in unsent else "SUCCEEDED" if was_due else "STANDBY"
            yield info.CallbackInfo(
                callback=callback, trigger=trigger, state=CallbackState.Value(f"CALLBACK_STATE_{state}")
            )


def _cancellation(operation: OperationState) -> info.NexusOperationCancellationInfo | None:
    if operation.cancel_requested is None:
        return None
    details: dict[str, Any] = {}
    if answer := operation.cancel_answered:
        state = "SUCCEEDED"
        if answer.HasField("nexus_operation_cancel_request_failed_event_attributes"):
            state = "FAILED"
            details["last_attempt_failure"] = answer.nexus_operation_cancel_request_failed_event_attributes.failure
    elif operation.started:
        state, details = _task_state(operation), _attempts(operation)
    else:
        state = "UNSPECIFIED"
    return info.NexusOperationCancellationInfo(
        requested_time=operation.cancel_requested.event_time,
        state=NexusOperationCancellationState.Value(f"NEXUS_OPERATION_CANCELLATION_STATE_{state}"),
        **details,
    )


def _task_state(operation: OperationState) -> str:
    progress = operation.progress
    return "BACKING_OFF" if progress.failed_at and not progress.task_queue else "SCHEDULED"


def _attempts(operation: OperationState) -> dict[str, Any]:
    progress = operation.progress
    is_backing_off = _task_state(operation) == "BACKING_OFF"
    is_waiting = progress.task_queue and not progress.started_at
    return {
        "attempt": progress.attempt,
        "last_attempt_complete_time": optional_timestamp(progress.failed_at),
        "last_attempt_failure": None if progress.last_failure is None else Failure.FromString(progress.last_failure),
        "next_attempt_schedule_time": timestamp(progress.scheduled_at) if is_backing_off else None,
        "blocked_reason": "No worker behind the endpoint has taken the task." if is_waiting else "",
    }
