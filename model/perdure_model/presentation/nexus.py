"""The name, state and last failure of a Nexus operation that a run waits for."""

from typing import NamedTuple

from temporalio.api.enums.v1 import PendingNexusOperationState
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow.v1 import PendingNexusOperationInfo

from perdure_protocol.conversions import nanos


class PendingOperation(NamedTuple):
    name: str
    endpoint: str
    state: str
    # These three are of the request to start the operation or, once it has started, of the request to cancel it.
    attempt: int
    last_failure: Failure
    # 0 unless it is waiting to be tried again.
    retry_at: int


def pending_operation(info: PendingNexusOperationInfo) -> PendingOperation:
    has_started = info.state == PendingNexusOperationState.PENDING_NEXUS_OPERATION_STATE_STARTED
    is_canceling = has_started and info.HasField("cancellation_info")
    task = info.cancellation_info if is_canceling else info
    retry_at = nanos(task.next_attempt_schedule_time)
    if has_started:
        state = "Canceling" if is_canceling else "Running"
    else:
        state = "Retrying" if retry_at else "Queued" if info.blocked_reason else "Starting"
    name = f"{info.service}/{info.operation}"
    return PendingOperation(name, info.endpoint, state, task.attempt, task.last_attempt_failure, retry_at)
